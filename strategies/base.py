"""A Flower `Strategy` that works on named tensors, and makes bytes only at Flower's boundary."""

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
    """What became of a cohort."""

    answered: list[int] = field(default_factory=list)
    failed: list[Failure] = field(default_factory=list)
    kept: list[int] | None = None
    _logged: dict[str, list[tuple[float, int]]] = field(default_factory=dict)

    def log(self, name: str, value: float, weight: int = 1) -> None:
        self._logged.setdefault(name, []).append((value, weight))

    @property
    def logs(self) -> dict[str, float]:
        """The weighted mean of each logged value; clients' values weigh by examples."""
        return {
            name: sum(value * weight for value, weight in pairs) / sum(w for _, w in pairs)
            for name, pairs in self._logged.items()
        }


class TensorStrategy(Strategy):
    """Holds the global `weights`, which start as the model's and are replaced, never changed.

    A round is `plan`, then `aggregate`. Flower's own loop reaches the same two through
    `configure_fit` and `aggregate_fit`.
    """

    remembered: ClassVar[tuple[str, ...]] = ()
    """Further attributes that cross rounds, and so belong in a checkpoint."""
    polls: bool = False
    """Whether it calls `poll_losses` or `ask_clients`, which privacy does not cover."""
    sends_several_models: ClassVar[bool] = False

    takes_unlike_networks: ClassVar[bool] = False
    """Whether it sends each of the `client_networks` tensors that fit, and maps updates back."""

    takes_topology: ClassVar[bool] = False
    """Whether it has an argument `topology`, which then gets that of the config."""

    has_no_server: ClassVar[bool] = False
    """Whether it only stands for the links between the clients."""

    needs_classes: ClassVar[bool] = False
    """Whether its own steps need a task with one class for each example."""

    needs_server_set: ClassVar[bool] = False
    """Whether it uses `server_set`. The partition then sets examples aside for it."""
    only_reads_updates: ClassVar[bool] = True
    """Whether its hooks never write to an update's tensors. A subclass, a filter or a weighting
    may state it again, which spares a copy of the frozen tensors for each update."""
    server_set: ServerSet | None = None
    """The server's own examples, if the partition gives it any."""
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
        """Dealt to the clients in turn. Empty if they all train the global network."""
        for network in self.client_networks:
            network.start  # noqa: B018 (before any client has trained it)
        self.private_parts = private_parts
        """The sampler and the weighting of client-level privacy, if the run has that."""
        self.clients = clients
        self.clients_per_round = clients if clients_per_round is None else clients_per_round
        if not 0 < self.clients_per_round <= clients:
            raise ValueError(f"cannot draw {clients_per_round} of {clients} clients a round")
        self.seed = seed
        self.layout = layout or Layout.of(model)
        self.device = next(model.parameters()).device
        self.weights: Tensors = pack_apart(model.state_dict(), self.layout)
        self.sizes: NDArray[np.int64] | None = None
        self.cohort: list[int] = []
        """This round's draws, in id order."""
        self.state_versions = np.zeros(clients, np.int64)
        """For each client, the last round from which it has state that the server accepted."""
        self.proxies: list[ClientProxy] = []
        """Flower's handle on each client, by id."""
        self.poller: Poll = self._poll_proxies
        self._asker: Ask = self._ask_proxies

    def start(self, sizes: Sequence[int] | None) -> None:
        """Take note of each client's number of training examples, where they are known."""
        self.sizes = None if sizes is None else np.array(sizes, np.int64)

    @abstractmethod
    def plan(self, server_round: int) -> list[Assignment]:
        """Draw the `cohort`, and instruct each of its clients once, in id order."""

    @abstractmethod
    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        """The next global weights, from at least one sound update."""

    def end_of_round(self, server_round: int, report: RoundReport) -> None:
        """`weights` are new, unless nobody answered. It may replace them, and log in `report`."""

    def model_to_score(self, server_round: int) -> Tensors:
        """What is scored and saved after that round. It must leave the strategy as it is."""
        return self.weights

    def instruct_for_scores(self, server_round: int, model: Tensors) -> list[Instruction]:
        """By id, what a client makes its own model from. `model` is the one to score."""
        return [self.about_global_model(server_round, model)] * self.clients

    def network_models(self, server_round: int, model: Tensors) -> Mapping[int, Tensors]:
        """The model that the server has for each of `distinct_networks`, if it has any.

        Each is scored on the test set. `model` is what `model_to_score` has given.
        """
        return {}

    def bytes_on_links(self, report: RoundReport, up: int, down: int) -> tuple[int, int]:
        """A round's bytes up and down, given those between the clients and one server."""
        return up, down

    def copies_uploaded(self, client_id: int) -> int:
        """To how many others that client sends its update. The simulated clock goes by it."""
        return 1

    @property
    def clients_have_own_models(self) -> bool:
        """Whether `instruct_for_scores` gives clients other models than the global one."""
        return self.sends_several_models

    @property
    def distinct_networks(self) -> dict[int, ClientNetwork]:
        """Each of `client_networks` once, by its first place among them."""
        return {self.client_networks.index(each): each for each in self.client_networks}

    def place_of_network(self, client_id: int) -> int:
        """The key of that client's network in `distinct_networks`; 0 if there are none."""
        networks = self.client_networks
        return networks.index(networks[client_id % len(networks)]) if networks else 0

    def layout_of(self, client_id: int) -> Layout:
        """The roles of the tensors that this client trains."""
        networks = self.client_networks
        return networks[client_id % len(networks)].layout if networks else self.layout

    def update_form(self, client_id: int) -> Tensors:
        """Tensors with the names, shapes and dtypes of those that this client sends."""
        networks = self.client_networks
        return networks[client_id % len(networks)].start if networks else self.weights

    def about_global_model(self, server_round: int, model: Tensors, **config: bool) -> Instruction:
        """An instruction that a client follows with the global network, whichever it trains."""
        is_other = self.client_networks and not self.layout.names(Role.LOCAL)
        network = protocol.GLOBAL_NETWORK if is_other else None
        return Instruction(server_round, model, {}, dict(config), network)

    def further_models(self) -> dict[str, Tensors]:
        """By name, for the folder of a finished run."""
        return {}

    def poll_losses(
        self, server_round: int, client_ids: Iterable[int], model: Tensors | None = None
    ) -> dict[int, float]:
        """The mean loss of `weights`, or that model, on the training data of each who answers."""
        asked = self.weights if model is None else model
        instruction = self.about_global_model(server_round, asked, **{protocol.POLL: True})
        return self.poller([self.assign(k, instruction) for k in sorted(set(map(int, client_ids)))])

    def ask_clients(
        self, server_round: int, client_ids: Iterable[int], about: Instruction | None = None
    ) -> Iterator[Update]:
        """In id order, each one's `answer_question`, as unchecked `extras`.

        The question is about `weights`, unless `about` has another model.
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
        """Tensors with the names, shapes and dtypes that a client must add to its reply."""
        return {}

    def find_fault(self, update: Update) -> str | None:
        """The reason to leave an update out, if there is one."""
        size = None if self.sizes is None else int(self.sizes[update.client_id])
        return find_fault(update, self.update_form(update.client_id), self.expected_extras(), size)

    def assign(self, client_id: int, instruction: Instruction) -> Assignment:
        return Assignment(client_id, instruction, int(self.state_versions[client_id]))

    def aggregate(self, server_round: int, replies: Iterable[Update | Failure]) -> RoundReport:
        """Advance `weights` by replies that come in id order. With no sound one, they stay."""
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
        """The server's step, from screened updates that come singly or in stacks."""
        frozen = frozen_in(self.weights)
        writes_before = _writes_to(frozen)
        if (first := next(updates, None)) is not None:
            self.weights = combine(server_round, chain([first], updates), report)
        elif self.steps_without_updates():
            self.weights = combine(server_round, updates, report)
        self.end_of_round(server_round, report)
        if _writes_to(frozen) != writes_before:  # The clients go by whether it is the same object.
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
        """The sound updates. The report gets who has answered, and why the others are left out."""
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
        """Take note of a client whose update counts: of its state, and of its logs."""
        report.answered.append(update.client_id)
        version = self.round_trained_in(update.client_id, server_round)
        self.state_versions[update.client_id] = version if update.has_state else 0
        for name, value in update.logs.items():
            report.log(name, value, update.examples)

    def client_records(self) -> dict[str, NDArray[Any]]:
        """Columns with one value per client, for the run folder."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """All that crosses rounds, apart from `weights`."""
        own = {name: getattr(self, name) for name in self.remembered}
        return {"state_versions": self.state_versions, "remembered": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state_versions = state["state_versions"]
        for name, value in state.get("remembered", {}).items():
            setattr(self, name, value)

    # What a run's loop calls

    def start_with(self, connection: Connection) -> None:
        """`start`, with the run's way to reach the clients."""
        self._connection, self.proxies = connection, connection.proxies
        self.poller, self._asker = connection.poll, connection.ask
        if self.server_set is None or self.needs_server_set:
            self.server_set = connection.server_set or self.server_set
        self.start(connection.sizes)
        if connection.clients_count_for_themselves:
            self.sizes = None

    def use_server_set(self, server_set: ServerSet) -> None:
        """Ahead of `start_with`, for a strategy whose messages take their size from it."""
        self.server_set = server_set

    def use_private_parts(self, parts: PrivateParts) -> None:
        """For a subclass whose constructor does not pass `private_parts` on."""
        self.private_parts = parts

    def plan_among(
        self, server_round: int, available: NDArray[np.bool_] | None, count: int
    ) -> list[Assignment]:
        """`plan` under a clock. A strategy that draws in its own way ignores both limits."""
        return self.plan(server_round)

    def adopt_weights(self, weights: Tensors) -> None:
        """From a checkpoint, or as the clients will decode them."""
        self.weights = weights

    def adopt_state_versions(self, versions: NDArray[np.int64]) -> None:
        """From a checkpoint, ahead of the rest of its state."""
        self.state_versions = versions.copy()

    @property
    def simulated_round_seconds(self) -> NDArray[np.float64] | None:
        """Each client's time for a round, if the run has a clock."""
        return self._connection.round_seconds if self._connection else None

    @property
    def scratch_folder(self) -> Path | None:
        """Where a `ModelFile` belongs: the run's folder, or else None for the system's choice."""
        return self._connection.scratch_folder if self._connection else None

    def round_trained_in(self, client_id: int, server_round: int) -> int:
        """The round whose model a client that answers now has started from."""
        return server_round

    # Flower's interface

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return common.ndarrays_to_parameters(protocol.to_arrays(self.weights))

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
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
        """Under Flower's own loop, every client scores every round's model on its hold-out."""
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
    """torch counts the in-place operations on each tensor."""
    return [flat._version for _, flat in frozen.parts] if frozen else []
