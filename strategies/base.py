"""`TensorStrategy`, the base class of our strategies, and the report that it makes of a round.

It is a Flower `Strategy` that works on named tensors. The tensors are turned into bytes only where
Flower's interface needs bytes.
"""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import numpy as np
from flwr import common
from flwr.common import EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy
from numpy.typing import NDArray
from torch import nn

from clients import protocol
from clients.promises import first_unpromised
from clients.protocol import Assignment, Failure, Instruction, Tensors, Update
from clients.vector import Frozen, Vector, frozen_in
from clients.weights import Layout, Role, pack_apart
from strategies.connection import Ask, Connection, Poll, PrivateParts
from strategies.handshake import meet_clients
from strategies.networks import ClientNetwork
from strategies.parts import Filter, ServerSet, Weighting
from strategies.screening import find_fault

_log = logging.getLogger(__name__)

T = TypeVar("T")

_SEE_UPDATES = ("aggregate", "combine", "observe", "find_fault", "select", "average", "weight")


@dataclass
class RoundReport:
    """The record of one round: which clients answered, failed or were kept, and what was logged.

    A strategy gets the report in `combine` and `end_of_round`, and can add metrics to it with
    `log`. Replies are read one at a time, so the report is complete only once `combine` has read
    all of its updates.

    Attributes:
        answered: The ids of the clients whose updates passed the server's checks.
        failed: A `Failure`, with the client's id and the reason, for each client that failed or
            whose update was rejected.
        kept: The ids of the clients that a filter, or a weighting such as `Krum`, chose for the
            average. It is None if no part made such a choice.
    """

    answered: list[int] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)
    kept: list[int] | None = None
    _logged: dict[str, list[tuple[float, int]]] = field(default_factory=dict)

    def log(self, name: str, value: float, weight: int = 1) -> None:
        """Add a value to the round's metrics.

        Values that are logged under the same name are averaged in `logs`.

        Args:
            name: The name of the metric.
            value: The value to record.
            weight: The weight of this value in the average.
        """
        self._logged.setdefault(name, []).append((value, weight))

    @property
    def logs(self) -> dict[str, float]:
        """The weighted mean of the values that were logged under each name.

        A value that a client logged is weighted by that client's number of examples.
        """
        return {
            name: sum(value * weight for value, weight in pairs) / sum(w for _, w in pairs)
            for name, pairs in self._logged.items()
        }


class TensorStrategy(Strategy):
    """The base class of strategies: a Flower `Strategy` that works on named PyTorch tensors.

    The strategy holds the global model in `weights`. In each round, `plan` draws the clients (the
    cohort) and says what each of them is sent. Then `aggregate` checks their replies and passes the
    valid updates to `combine`, which returns the next weights. Flower's own loop reaches the same
    two steps through `configure_fit` and `aggregate_fit`.

    A subclass must implement `plan` and `combine`. Most methods are easier to write as a subclass
    of `ComposedStrategy`, which implements both.

    Args:
        model: The network whose tensors are the first global weights.
        clients: The number of clients. Their ids run from 0 to `clients - 1`.
        clients_per_round: How many clients are drawn in each round. By default, all of them.
        seed: The seed from which the strategy's random draws are derived.
        layout: The role of each of the model's tensors, such as trainable, buffer, frozen or local.
            By default it is worked out from `model`.
        private_parts: The sampler and the weighting of client-level differential privacy, if the
            run uses it.
        client_networks: The networks that the clients train, if they do not all train `model`.

    Raises:
        ValueError: If `clients_per_round` is not between 1 and `clients`.
    """

    remembered: ClassVar[tuple[str, ...]] = ()
    """The names of the attributes that a subclass keeps from one round to the next.

    They are saved in each checkpoint, and restored when a run resumes.
    """
    polls: bool = False
    """Whether the strategy calls `poll_losses` or `ask_clients`.

    Differential privacy does not cover the clients' answers, so a private run refuses them.
    """
    sends_several_models: ClassVar[bool] = False
    """Whether different clients may be sent different models in the same round.

    A subclass of `ComposedStrategy` that overrides `client_view` gets True automatically.
    """

    takes_unlike_networks: ClassVar[bool] = False
    """Whether the strategy supports clients whose networks differ from the global one.

    Such a strategy sends each client tensors that fit its entry in `client_networks`, and maps the
    client's update back to the global model.
    """

    takes_topology: ClassVar[bool] = False
    """Whether the constructor has an argument `topology`, which gets the config's topology."""

    has_no_server: ClassVar[bool] = False
    """Whether the method has no server, so that the strategy only simulates the clients' links."""

    needs_classes: ClassVar[bool] = False
    """Whether the server's own computations need a task with one class for each example."""

    needs_server_set: ClassVar[bool] = False
    """Whether the strategy uses `server_set`. The partition then sets examples aside for it."""
    only_reads_updates: ClassVar[bool] = True
    """Whether the hooks of this class never change an update's tensors in place.

    The promise is not inherited. A subclass, a filter or a weighting that overrides a hook which
    sees updates may set it again. Without the promise, the model's frozen tensors are copied for
    each update.
    """
    server_set: ServerSet | None = None
    """The examples that the server holds, or None if the partition gives it none."""
    _connection: Connection | None = None

    def __init__(
        self,
        model: nn.Module,
        *,
        clients: int,
        clients_per_round: int | None = None,
        seed: int = 0,
        layout: Layout | None = None,
        private_parts: PrivateParts | None = None,
        client_networks: Sequence[ClientNetwork] = (),
    ) -> None:
        self.client_networks = list(client_networks)
        """The networks that the clients train, or an empty list if all train the global one.

        They are dealt out in turn, so client k has `client_networks[k % len(client_networks)]`.
        """
        for network in self.client_networks:
            network.start  # noqa: B018 (before any client has trained it)
        self.private_parts = private_parts
        """The sampler and the weighting of client-level privacy, or None without it."""
        self.clients = clients
        self.clients_per_round = clients if clients_per_round is None else clients_per_round
        if not 0 < self.clients_per_round <= clients:
            raise ValueError(f"cannot draw {clients_per_round} of {clients} clients a round")
        self.seed = seed
        self.layout = layout or Layout.of(model)
        self.device = next(model.parameters()).device
        """The device of the model, on which the server computes."""
        self.weights: Tensors = pack_apart(model.state_dict(), self.layout)
        """The global model's tensors by name, without those that stay with the clients.

        They start as the model's. Replace this mapping with a new one, and never change its tensors
        in place.
        """
        self.sizes: NDArray[np.int64] | None = None
        """Each client's number of training examples, by id, or None if they are not known."""
        self.cohort: list[int] = []
        """The ids of the clients drawn in this round, in order. An id repeats if drawn twice."""
        self.state_versions = np.zeros(clients, np.int64)
        """For each client, the last round whose local state the server accepted, or 0."""
        self.proxies: list[ClientProxy] = []
        """Flower's `ClientProxy` for each client, by id."""
        self.poller: Poll = self._poll_proxies
        """The function through which `poll_losses` reaches the clients."""
        self._asker: Ask = self._ask_proxies

    def start(self, sizes: Sequence[int] | None) -> None:
        """Prepare for the first round, once the clients are known.

        An override must call `super().start(sizes)`.

        Args:
            sizes: Each client's number of training examples, by id, or None if they are not known.
        """
        self.sizes = None if sizes is None else np.array(sizes, np.int64)

    @abstractmethod
    def plan(self, server_round: int) -> list[Assignment]:
        """Draw this round's clients, store their ids in `cohort`, and say what each is sent.

        Args:
            server_round: The number of the round, counted from 1.

        Returns:
            One assignment for each distinct client of the cohort, in id order. `assign` makes them.
        """

    @abstractmethod
    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        """Compute the next global weights from the clients' updates.

        It is called only if at least one update has passed `find_fault`. The exception is
        client-level privacy, under which the server adds noise even if no client answers.

        Args:
            server_round: The number of the round, counted from 1.
            updates: The valid updates, in id order. They can be read only once.
            report: The round's report, in which the strategy may log metrics.

        Returns:
            The next value of `weights`.
        """

    def end_of_round(self, server_round: int, report: RoundReport) -> None:
        """Do any further work after the server's step. By default it does nothing.

        It is called in every round. `weights` already holds the new model, or still the old one if
        no client answered. An override may replace `weights`.

        Args:
            server_round: The number of the round, counted from 1.
            report: The round's report, in which the strategy may log metrics.
        """

    def model_to_score(self, server_round: int) -> Tensors:
        """Return the model that is evaluated and saved after a round. By default it is `weights`.

        Override it if the method evaluates another model than the one that it trains, such as an
        average over rounds. It must not change the strategy.

        Args:
            server_round: The round that has just ended.
        """
        return self.weights

    def instruct_for_scores(self, server_round: int, model: Tensors) -> list[Instruction]:
        """Say what each client is sent when the clients' own (personal) models are evaluated.

        Args:
            server_round: The round that has just ended.
            model: The result of `model_to_score`.

        Returns:
            For each client, by id, the instruction from which it makes its own model. By default
            every client gets `model`.
        """
        return [self.about_global_model(server_round, model)] * self.clients

    def network_models(self, server_round: int, model: Tensors) -> Mapping[int, Tensors]:
        """Return the server's model for each of `distinct_networks`, if it has such models.

        Each of these models is evaluated on the test set.

        Args:
            server_round: The round that has just ended.
            model: The result of `model_to_score`.

        Returns:
            The models, under the keys of `distinct_networks`. By default there are none.
        """
        return {}

    def bytes_on_links(self, report: RoundReport, up: int, down: int) -> tuple[int, int]:
        """Return how many bytes a round has sent up and down, over all links.

        Override it if the method has other links than those between the clients and one server.

        Args:
            report: The round's report.
            up: The bytes that the clients would send to a single server.
            down: The bytes that a single server would send to the clients.

        Returns:
            The bytes up and the bytes down. By default they are `up` and `down`.
        """
        return up, down

    def copies_uploaded(self, client_id: int) -> int:
        """Return the number of recipients of a client's update. By default it is 1.

        The simulated clock uses this number for the client's upload time.
        """
        return 1

    @property
    def clients_have_own_models(self) -> bool:
        """Whether `instruct_for_scores` gives clients other models than the global one."""
        return self.sends_several_models

    @property
    def distinct_networks(self) -> dict[int, ClientNetwork]:
        """The entries of `client_networks` without repeats, each under its first index there."""
        return {self.client_networks.index(each): each for each in self.client_networks}

    def place_of_network(self, client_id: int) -> int:
        """Return the key of a client's network in `distinct_networks`, or 0 if that is empty."""
        networks = self.client_networks
        return networks.index(networks[client_id % len(networks)]) if networks else 0

    def layout_of(self, client_id: int) -> Layout:
        """Return the layout of a client's network, which gives the role of each tensor."""
        networks = self.client_networks
        return networks[client_id % len(networks)].layout if networks else self.layout

    def update_form(self, client_id: int) -> Tensors:
        """Return tensors with the names, shapes and dtypes that a client's update must have."""
        networks = self.client_networks
        return networks[client_id % len(networks)].start if networks else self.weights

    def about_global_model(self, server_round: int, model: Tensors, **config: bool) -> Instruction:
        """Make an instruction about the global model, for a poll, a question or an evaluation.

        A client that trains another network follows it with the global network, unless the model
        has local tensors.

        Args:
            server_round: The number of the round, counted from 1.
            model: The tensors to send, which must fit the global network.
            **config: Flags to put in the instruction's config.

        Returns:
            The instruction, which has no extras.
        """
        is_other = self.client_networks and not self.layout.names(Role.LOCAL)
        network = protocol.GLOBAL_NETWORK if is_other else None
        return Instruction(server_round, model, {}, dict(config), network)

    def further_models(self) -> dict[str, Tensors]:
        """Return further models, by name, to save in the run folder when the run ends."""
        return {}

    def poll_losses(
        self, server_round: int, client_ids: Iterable[int], model: Tensors | None = None
    ) -> dict[int, float]:
        """Ask clients for a model's mean loss on their training data. They do not train.

        A strategy that calls this must set `polls`.

        Args:
            server_round: The number of the round, counted from 1.
            client_ids: The clients to ask.
            model: The model to evaluate. By default it is `weights`.

        Returns:
            The loss of each client that answered, by id.
        """
        asked = self.weights if model is None else model
        instruction = self.about_global_model(server_round, asked, **{protocol.POLL: True})
        return self.poller([self.assign(k, instruction) for k in sorted(set(map(int, client_ids)))])

    def ask_clients(
        self, server_round: int, client_ids: Iterable[int], about: Instruction | None = None
    ) -> Iterator[Update]:
        """Have clients run their `answer_question` hook, and yield the answers.

        A strategy that calls this must set `polls`. A client that fails is skipped with a warning.

        Args:
            server_round: The number of the round, counted from 1.
            client_ids: The clients to ask.
            about: An instruction with the model that the question is about. By default the question
                is about `weights`.

        Yields:
            An `Update` for each client that answered, in id order. The answer is in its `extras`,
            which have not been checked.
        """
        about = about or self.about_global_model(server_round, self.weights)
        instruction = replace(about, config={**about.config, protocol.QUESTION: True})
        asked = [self.assign(k, instruction) for k in sorted(set(map(int, client_ids)))]
        for reply in self._asker(asked):
            if isinstance(reply, Failure):
                _log.warning("Client %d has not answered: %s.", reply.client_id, reply.reason)
            else:
                yield reply.to(self.device)

    def _ask_proxies(self, asked: list[Assignment]) -> Iterator[Update | Failure]:
        for each, message in zip(asked, protocol.to_messages(asked), strict=True):
            reply = self.proxies[each.client_id].fit(FitIns(*message), None, None)
            yield protocol.read_reply(each.client_id, reply, Layout({}))

    def _poll_proxies(self, asked: list[Assignment]) -> dict[int, float]:
        losses: dict[int, float] = {}
        for each, message in zip(asked, protocol.to_messages(asked), strict=True):
            reply = self.proxies[each.client_id].evaluate(EvaluateIns(*message), None, None)
            losses |= {each.client_id: reply.loss} if reply.num_examples else {}
        return losses

    def expected_extras(self) -> Tensors:
        """Describe the further tensors that each client must send with its update.

        `find_fault` rejects an update whose `extras` lack one of them, or have it in another shape
        or dtype.

        Returns:
            Tensors with the required names, shapes and dtypes. Their values do not matter. By
            default there are none.
        """
        return {}

    def find_fault(self, update: Update) -> str | None:
        """Check an update before it is used.

        By default it checks the number of examples that the client claims, the names, shapes and
        dtypes of the tensors and the expected extras, and that the values are finite. Override it
        to add checks.

        Args:
            update: One client's update.

        Returns:
            The reason to leave the update out, or None if the update is valid.
        """
        size = None if self.sizes is None else int(self.sizes[update.client_id])
        return find_fault(update, self.update_form(update.client_id), self.expected_extras(), size)

    def assign(self, client_id: int, instruction: Instruction) -> Assignment:
        """Address an instruction to one client, for the list that `plan` returns.

        The assignment also tells the client from which round to take its local state.
        """
        return Assignment(client_id, instruction, int(self.state_versions[client_id]))

    def aggregate(self, server_round: int, replies: Iterable[Update | Failure]) -> RoundReport:
        """Check a round's replies, replace `weights` by `combine`, and call `end_of_round`.

        If there is no valid update, `combine` is not called, except under client-level privacy.

        Args:
            server_round: The number of the round, counted from 1.
            replies: Each client's update or failure, in id order.

        Returns:
            The round's report.
        """
        report = RoundReport()
        updates = self.screen_replies(server_round, replies, report)
        if frozen_in(self.weights) and self._may_write_to_updates():
            updates = (replace(each, tensors=Vector.of(each.tensors)) for each in updates)
        return self.take_server_step(server_round, updates, self.combine, report)

    def take_server_step(
        self,
        server_round: int,
        updates: Iterator[T],
        combine: Callable[[int, Iterator[T], RoundReport], Tensors],
        report: RoundReport,
    ) -> RoundReport:
        """Take the server's step from checked updates, which come singly or in stacks."""
        frozen = frozen_in(self.weights)
        writes_before = _writes_to(frozen)
        if (first := next(updates, None)) is not None:
            self.weights = combine(server_round, chain([first], updates), report)
        elif self.steps_without_updates():
            self.weights = combine(server_round, updates, report)
        self.end_of_round(server_round, report)
        # Clients notice a change of the frozen tensors only if those are a new object.
        if _writes_to(frozen) != writes_before:
            self.weights = pack_apart(dict(self.weights), self.layout)
        elif frozen and not frozen_in(self.weights):
            self.weights = pack_apart(self.weights, self.layout, frozen)
        return report

    def steps_without_updates(self) -> bool:
        """Whether the server still takes a step in a round where no client answers."""
        return False

    def _may_write_to_updates(self) -> bool:
        parts = (part for part in vars(self).values() if isinstance(part, Filter | Weighting))
        kinds = map(type, (self, *parts))
        return any(first_unpromised(kind, _SEE_UPDATES, "only_reads_updates") for kind in kinds)

    def screen_replies(
        self, server_round: int, replies: Iterable[Update | Failure], report: RoundReport
    ) -> Iterator[Update]:
        """Yield the valid updates. Record in the report who answered, and why others failed."""
        for reply in replies:
            client_id = reply.client_id
            if isinstance(reply, Failure):
                report.failed.append(reply)
            elif fault := self.find_fault(reply):
                report.failed.append(Failure(client_id, fault))
            else:
                self.note_answer(server_round, reply, report)
                yield reply.to(self.device)

    def note_answer(self, server_round: int, update: Update, report: RoundReport) -> None:
        """Record that a client's update was accepted.

        This adds the client and its logs to the report, and updates `state_versions`.

        Args:
            server_round: The number of the round, counted from 1.
            update: The accepted update.
            report: The round's report.
        """
        report.answered.append(update.client_id)
        version = self.round_trained_in(update.client_id, server_round)
        self.state_versions[update.client_id] = version if update.has_state else 0
        for name, value in update.logs.items():
            report.log(name, value, update.examples)

    def client_records(self) -> dict[str, NDArray[Any]]:
        """Return named columns, each with one value per client, to save in the run folder."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return the state for a checkpoint: all that lasts across rounds, except `weights`.

        It includes the attributes that `remembered` names, so few subclasses need to override it.
        """
        own = {name: getattr(self, name) for name in self.remembered}
        return {"state_versions": self.state_versions, "remembered": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned. It is called after `start`."""
        self.state_versions = state["state_versions"]
        for name, value in state.get("remembered", {}).items():
            setattr(self, name, value)

    # What a run's loop calls

    def start_with(self, connection: Connection) -> None:
        """Take the run's connection to the clients, and then call `start`."""
        self._connection, self.proxies = connection, connection.proxies
        self.poller, self._asker = connection.poll, connection.ask
        if self.server_set is None or self.needs_server_set:
            self.server_set = connection.server_set or self.server_set
        self.start(connection.sizes)
        if connection.clients_count_for_themselves:
            self.sizes = None

    def use_server_set(self, server_set: ServerSet) -> None:
        """Set `server_set` before `start_with`, in case the size of messages depends on it."""
        self.server_set = server_set

    def use_private_parts(self, parts: PrivateParts) -> None:
        """Set `private_parts`, for a subclass whose constructor does not pass them on."""
        self.private_parts = parts

    def plan_among(
        self, server_round: int, available: NDArray[np.bool_] | None, count: int
    ) -> list[Assignment]:
        """Plan a round under a simulated clock, drawing `count` of the `available` clients.

        A strategy that draws in its own way ignores both limits.
        """
        return self.plan(server_round)

    def adopt_weights(self, weights: Tensors) -> None:
        """Replace `weights` by those of a checkpoint, or by those that clients will decode."""
        self.weights = weights

    def adopt_state_versions(self, versions: NDArray[np.int64]) -> None:
        """Restore `state_versions` from a checkpoint, before the rest of the state is loaded."""
        self.state_versions = versions.copy()

    @property
    def simulated_round_seconds(self) -> NDArray[np.float64] | None:
        """Each client's time for a round, if the run has a clock."""
        return self._connection.round_seconds if self._connection else None

    @property
    def scratch_folder(self) -> Path | None:
        """The folder to pass to `ModelFile.new`.

        It is the run's folder, or None, which stands for the system's temporary folder.
        """
        return self._connection.scratch_folder if self._connection else None

    def round_trained_in(self, client_id: int, server_round: int) -> int:
        """Return the round whose global model this client's update started from."""
        return server_round

    # Flower's interface

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        """Return `weights` as Flower's `Parameters`. Flower's own loop calls this first."""
        return common.ndarrays_to_parameters(protocol.to_arrays(self.weights))

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Plan a round for Flower's own loop, and return each drawn client with its message.

        The first call waits for all clients, learns their ids and calls `start`. Every call takes
        `parameters` as the global weights, and then calls `plan`.
        """
        if not self.proxies:
            self.proxies, sizes = meet_clients(client_manager, self.clients)
            self.start(sizes)
        given = Instruction.from_flower(common.parameters_to_ndarrays(parameters), {}, self.layout)
        self.weights = {name: given.tensors[name].to(old) for name, old in self.weights.items()}
        assignments = self.plan(server_round)
        messages = zip(assignments, protocol.to_messages(assignments), strict=True)
        return [(self.proxies[a.client_id], FitIns(*message)) for a, message in messages]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        """Aggregate a round's results for Flower's own loop, by calling `aggregate`.

        Returns:
            The new weights and the round's logs, or `(None, {})` if there was no valid update.

        Raises:
            RuntimeError: If `configure_fit` has not been called yet.
        """
        if not self.proxies:
            raise RuntimeError("configure_fit must come first: it learns the clients' ids")
        ids = {proxy.cid: client_id for client_id, proxy in enumerate(self.proxies)}
        ordered = sorted(results, key=lambda result: ids[result[0].cid])
        replies = (
            protocol.read_reply(ids[proxy.cid], result, self.layout_of(ids[proxy.cid]))
            for proxy, result in ordered
        )
        report = self.aggregate(server_round, replies)
        for failure in report.failed:
            _log.warning("Client %d was left out: %s.", failure.client_id, failure.reason)
        if not report.answered:
            return None, {}
        return common.ndarrays_to_parameters(protocol.to_arrays(self.weights)), dict(report.logs)

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Ask every client to evaluate the round's model on its hold-out, in Flower's own loop.

        No client is asked if there are `client_networks`.
        """
        if self.client_networks:  # Under Flower's own loop a client has no network but its own.
            return []
        versions = self.state_versions.tolist()
        each: Any = ({protocol.ROUND: server_round, protocol.STATE_VERSION: v} for v in versions)
        return [(proxy, EvaluateIns(parameters, next(each))) for proxy in self.proxies]

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        """Average the clients' evaluations by their numbers of examples, for Flower's own loop.

        Returns:
            The mean loss, or None without any examples, and a dictionary with the mean accuracy if
            the clients reported accuracies.
        """
        report = RoundReport()
        for _, result in results:
            if result.num_examples:
                report.log("loss", result.loss, result.num_examples)
                if "accuracy" in result.metrics:
                    report.log("accuracy", float(result.metrics["accuracy"]), result.num_examples)
        means = report.logs
        return means.pop("loss", None), dict(means)

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        """Override this to score the model on the server under Flower's own loop."""
        return None


def _writes_to(frozen: Frozen | None) -> list[int]:
    """Return torch's count of the in-place operations on each of the frozen flat tensors."""
    return [flat._version for _, flat in frozen.parts] if frozen else []
