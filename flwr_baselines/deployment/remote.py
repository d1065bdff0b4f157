"""The runtime whose clients are other processes. Nothing that they send is trusted."""

import json
import logging
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.common import Code, EvaluateIns, EvaluateRes, FitIns, Parameters, Scalar
from flwr.server.client_proxy import ClientProxy
from torch import Tensor

from clients import Layout, protocol
from clients.protocol import Assignment, Failure, Instruction, Tensors, Update
from clients.scoring import Tally
from clients.vector import Frozen, frozen_in
from flwr_baselines.assembly.building.virtual_proxy import VirtualProxy
from flwr_baselines.assembly.experiment import Experiment
from flwr_baselines.config.schema import DeploymentConfig
from flwr_baselines.deployment.arrivals import RealFlights
from flwr_baselines.deployment.catching_up import BEHIND, short_message
from flwr_baselines.deployment.frozen import DELIVERY, WANTED, as_parameters
from flwr_baselines.deployment.handshake import (
    FINAL_MODEL,
    KEEP,
    STATE_HASH,
    TERMS,
    WITHHELD,
    Terms,
    printable,
)
from flwr_baselines.deployment.masking.messages import KEY as MASKING
from flwr_baselines.deployment.masking.messages import Request
from flwr_baselines.deployment.masking.server_side import MaskedSum, Sites
from flwr_baselines.deployment.roster import Roster
from flwr_baselines.runtimes.base import Absence, Runtime
from strategies import AsyncStrategy
from strategies.server import Server
from strategies.transforms.secure_sum import SecureSum

_log = logging.getLogger(__name__)

Call = Callable[[Parameters, dict[str, Scalar], ClientProxy, float], Any]


class Remote(Runtime):
    def __init__(
        self,
        experiment: Experiment,
        config: DeploymentConfig,
        roster: Roster,
        terms: Terms,
        sizes: list[int],
        own: Runtime,
    ) -> None:
        """`own` runs models on the server's own examples."""
        self._roster = roster
        self._config, self._sizes, self._own = config, sizes, own
        self._make_client, self._layout = experiment.engine.client, experiment.network.layout
        self._strategy, uplink = experiment.strategy, experiment.server.uplink
        self._compressed = uplink is not None and uplink.codec is not None
        self.min_answers = self._config.min_answers
        self._terms = terms.model_dump_json()
        self._blank_tally = experiment.score_plan.blank_tally
        self._metrics = [metric.name for metric in experiment.score_plan.scoring.metrics]
        self._scored_round, self._unscored = 0, set[int]()
        self._withheld_metrics: set[str] = set()
        self._keep: dict[int, str] = {}
        self._turns: list[Any] = [
            threading.Lock() if config.arrival == "real" else nullcontext() for _ in sizes
        ]

    def meet(self) -> tuple[list[ClientProxy], list[int]]:
        # Connections come and go, so a strategy gets placeholder proxies that only carry the id.
        return [VirtualProxy(k, self._make_client) for k in range(len(self._sizes))], self._sizes

    def train(self, assignments: Sequence[Assignment]) -> Iterator[Update | Failure]:
        replies = self._ask_all(assignments, _fit)
        for each, (_, reply) in zip(assignments, replies, strict=True):
            yield self._read_update(each, reply)

    def train_into_sum(
        self, assignments: Sequence[Assignment], total: SecureSum
    ) -> list[Update | Failure]:
        def ask(requests: Mapping[int, Request]) -> Iterator[tuple[int, str | Failure]]:
            nothing = Instruction(total.plan.round, {})
            asked = [Assignment(k, nothing) for k in requests]
            for k, reply in self._ask_all(asked, _evaluate, requests):
                if not isinstance(reply, Absence) and reply.status.code != Code.OK:
                    reply = Failure(k, printable(reply.status.message))
                yield k, reply if isinstance(reply, Failure) else str(reply.metrics.get(MASKING))

        def train(requests: Mapping[int, Request]) -> Iterator[Update | Failure]:
            asked = [each for each in assignments if each.client_id in requests]
            for each, (_, reply) in zip(asked, self._ask_all(asked, _fit, requests), strict=True):
                yield self._read_update(each, reply, is_masked=True)

        return MaskedSum(total, Sites(ask, train)).run()

    def ask(self, assignments: Sequence[Assignment]) -> Iterator[Update | Failure]:
        return self.train(assignments)  # The instruction says that it is a question.

    def adapt(self, server: Server) -> Server:
        if self._config.arrival != "real":
            return server
        assert isinstance(server.strategy, AsyncStrategy) and server.schedule.devices
        flights = RealFlights(server.strategy, server.schedule.devices, server.ledger, self._launch)
        return replace(server, schedule=flights)

    def _launch(self, assignment: Assignment) -> Future[Update | Failure]:
        return in_thread(lambda: next(self.train([assignment])))

    def _read_update(
        self, assignment: Assignment, reply: Any, is_masked: bool = False
    ) -> Update | Failure:
        client_id = assignment.client_id
        layout = protocol.holding(
            self._strategy.layout_of(client_id), frozen_in(assignment.instruction.tensors)
        )
        if not isinstance(reply, Absence):
            is_answer = protocol.QUESTION in assignment.instruction.config
            only_extras = self._compressed or is_masked or is_answer
            reply = protocol.read_reply(client_id, reply, Layout({}) if only_extras else layout)
        if isinstance(reply, Failure):
            return type(reply)(client_id, printable(reply.reason))
        update: Update = reply
        return update

    def assess(self, assignments: Sequence[Assignment]) -> dict[int, dict[str, Tally]]:
        found, missing = {}, set()
        for k, reply in self._ask_all(assignments, _evaluate):
            try:
                found[k] = self._read_tallies(reply)
            except Exception as error:  # What a peer sends can be wrong in any way.
                _log.warning("Client %d is left out of the scores: %s.", k, printable(error))
            if k not in found or WITHHELD in reply.metrics:
                missing.add(k)
        if assignments and protocol.POLL not in (first := assignments[0].instruction).config:
            earlier = self._unscored if first.round == self._scored_round else set()
            self._scored_round, self._unscored = first.round, earlier | missing
        self._drop_partial_metrics([tally for own in found.values() for tally in own.values()])
        return found

    def unscored(self) -> list[int]:
        return sorted(self._unscored)

    def _drop_partial_metrics(self, tallies: Sequence[Tally]) -> None:
        """Drops any metric that a site withholds, as it would look like a score over all sites."""
        for name in self._metrics:
            if not all(name in tally.statistics for tally in tallies):
                for tally in tallies:
                    tally.statistics.pop(name, None)
                if name not in self._withheld_metrics:
                    self._withheld_metrics.add(name)
                    _log.warning("The sites' scores lack %s: a site withholds its counts.", name)

    def score_holdouts(self, server_round: int, weights: Tensors) -> dict[int, Tally]:
        instruction = self._strategy.about_global_model(server_round, weights)
        found = self.assess([Assignment(k, instruction) for k in range(len(self._sizes))])
        return {k: tallies["holdout"] for k, tallies in found.items() if "holdout" in tallies}

    def predict(self, models: Sequence[Tensors], split: str, network: int | None = None) -> Tensor:
        return self._own.predict(models, split, network)

    def state_hashes(self, versions: Mapping[int, int]) -> list[str | None]:
        question = Instruction(0, {}, config={STATE_HASH: True})
        asked = [Assignment(k, question, version) for k, version in versions.items()]
        replies = self._ask_all(asked, _evaluate)
        return [getattr(reply, "metrics", {}).get(STATE_HASH) for _, reply in replies]

    def hand_over(self, assignments: Sequence[Assignment]) -> None:
        each = {id(a.instruction): a.instruction for a in assignments}
        final = {key: replace(i, config={**i.config, FINAL_MODEL: True}) for key, i in each.items()}
        sent = [replace(a, instruction=final[id(a.instruction)]) for a in assignments]
        for k, reply in self._ask_all(sent, _evaluate):
            if isinstance(reply, Absence) or reply.status.code != Code.OK:
                cause = reply.reason if isinstance(reply, Absence) else reply.status.message
                _log.warning("Client %d has not got the final model: %s.", k, printable(cause))

    def keep_states(self, client_id: int, versions: Collection[int]) -> None:
        self._keep[client_id] = json.dumps(sorted(versions))

    def await_return(self, absent: Collection[int], since: float) -> bool:
        deadline = since + self._config.wait_seconds
        return time.monotonic() < deadline and self._roster.wait_until_joined(absent, 1, deadline)

    def _read_tallies(self, reply: EvaluateRes | Absence) -> dict[str, Tally]:
        if isinstance(reply, Absence) or reply.status.code != Code.OK:
            raise ValueError(reply.reason if isinstance(reply, Absence) else reply.status.message)
        plain = json.loads(str(reply.metrics["tallies"]))
        return {
            name: Tally.from_plain(each, self._blank_tally, self._metrics)
            for name, each in plain.items()
        }

    def _ask_all(
        self,
        assignments: Sequence[Assignment],
        call: Call,
        masking: Mapping[int, Request] | None = None,
    ) -> Iterator[tuple[int, Any]]:
        """Sends all assignments at once, under one deadline. Yields the replies in id order.

        `masking` has each client's own request, in a phase of secure aggregation.
        """
        messages = list(protocol.to_messages(assignments, for_sites=self._layout))
        deadline = time.monotonic() + self._config.round_seconds
        futures, shortcuts = {}, {id(a.shortcut): a for a in assignments if a.shortcut}
        short = {
            key: short_message(each.shortcut, each.instruction.tensors)
            for key, each in shortcuts.items()
            if each.shortcut
        }
        for assignment, (weights, config) in zip(assignments, messages, strict=True):
            client_id = assignment.client_id
            config = {**config, TERMS: self._terms}
            # The versions to keep are sent only once, because the client may have stored a newer
            # version by the next message.
            keeps_all = call is not _fit and (self._config.arrival == "real" or masking is not None)
            config[KEEP] = "" if keeps_all else self._keep.pop(client_id, "")
            if masking is not None:
                config[MASKING] = masking[client_id].model_dump_json()
            frozen = frozen_in(assignment.instruction.tensors)
            question = partial(_with_frozen, frozen, call, weights, config)
            if assignment.shortcut:
                steps, notes = short[id(assignment.shortcut)]
                notes = protocol.without_notes(config) | notes
                question = partial(
                    _either, partial(_with_frozen, frozen, call, steps, notes), question
                )
            futures[client_id] = in_thread(partial(self._ask, client_id, question, deadline))
        for client_id in list(futures):
            try:
                yield client_id, futures.pop(client_id).result(max(deadline - time.monotonic(), 0))
            except TimeoutError:
                # A hung client does not even read its instruction. Only disconnecting ends the
                # call.
                if (late := self._roster.members.get(client_id)) is not None:
                    self._roster.drop(late)
                yield client_id, self._late(client_id)

    def _ask(self, client_id: int, question: Callable[..., Any], deadline: float) -> Any:
        """Asks one client. If it reconnects in time it is asked again, with the same answer."""
        while (left := deadline - time.monotonic()) > 0:
            proxy = self._roster.member(client_id, self._config.rejoin_seconds, deadline)
            if proxy is None:
                return Absence(client_id, "it is not connected")
            try:
                # A client that is still training may be asked for scores.
                with self._turns[client_id]:
                    return question(proxy, left)
            except Exception:  # Each transport has its own errors for a connection that is gone.
                self._roster.drop(proxy)
        return self._late(client_id)

    def _late(self, client_id: int) -> Absence:
        return Absence(client_id, f"it missed the deadline of {self._config.round_seconds:g} s")


def _with_frozen(
    frozen: Frozen | None, call: Call, weights: Parameters, config: dict[str, Scalar], *whom: Any
) -> Any:
    reply = call(weights, config, *whom)
    if frozen and reply.status.message == WANTED:
        taken = _evaluate(as_parameters(frozen), config | {DELIVERY: True}, *whom)
        reply = call(weights, config, *whom) if taken.status.code == Code.OK else taken
    return reply


def _either(short: Callable[..., Any], whole: Callable[..., Any], *whom: Any) -> Any:
    return whole(*whom) if (reply := short(*whom)).status.message == BEHIND else reply


def _fit(weights: Parameters, config: dict[str, Scalar], proxy: ClientProxy, left: float) -> Any:
    return proxy.fit(FitIns(weights, config), left, int(config[protocol.ROUND]))


def _evaluate(weights: Parameters, config: dict[str, Any], proxy: ClientProxy, left: float) -> Any:
    return proxy.evaluate(EvaluateIns(weights, config), left, config[protocol.ROUND])


def in_thread(function: Callable[[], Any]) -> Future[Any]:
    """Runs `function` in a daemon thread, which unlike an executor's cannot block exit."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
