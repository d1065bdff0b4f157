"""The schedule of an asynchronous method, in which a round is one step of the server.

A flight is one client's job. It records the client, the round whose model the client got, and the
time at which it ends (lands). The client is trained only once its update is due, and a global model
is kept only while a flight needs it. All flights that land at the same instant are taken in before
any new flight starts. A client whose update waits in the buffer is not drawn.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clients.protocol import Assignment, Instruction, Update, generator
from clients.vector import Unchanging, changing, frozen_in
from clients.weights import pack
from strategies.asynchronous import AsyncStrategy
from strategies.base import RoundReport
from strategies.screening import find_misfit
from strategies.timing.devices import Devices
from strategies.timing.schedule import Arrivals, Available, Clocked, Draw, Replies

# A step gives up after this many dropped clients for each place in flight and in the buffer.
_PATIENCE = 20
# If each step has one update, the run ends only after this many failures in a row.
_MOST_FAILURES = 10


class Flight(NamedTuple):
    lands: float
    lot: float
    """A random number that breaks ties between flights that land at the same time."""
    client_id: int
    round: int
    answers: bool


@dataclass(kw_only=True)
class Buffer(Draw):
    """A step that is under way. Its `assignments` are for the clients that start during it."""

    round: int
    rng: np.random.Generator
    offline: NDArray[np.int64]
    arrived: list[Flight] = field(default_factory=list)


class Flights(Clocked):
    strategy: AsyncStrategy
    discounts = True

    def __init__(self, strategy: AsyncStrategy, devices: Devices) -> None:
        super().__init__(strategy, devices)
        self.flying: list[Flight] = []
        self.free = np.ones(strategy.clients, bool)
        """For each client, whether it can be drawn."""
        self._models: dict[int, Instruction] = {}
        self._stored: dict[int, Unchanging] = {}
        self._failures = 0

    def draw(self, server_round: int, available: Available) -> Buffer:
        """Let the clock run until the buffer is full, and replace each client that lands."""
        step, strategy = self.begin_step(server_round, available), self.strategy
        most_dropped = _PATIENCE * (strategy.concurrency + strategy.buffer)
        while len(step.arrived) < strategy.buffer and len(step.dropped) < most_dropped:
            if not self.flying or self.flying[0].lands > self.clock:
                self.take_off(step)
            if not self.flying:
                break
            flight = heapq.heappop(self.flying)
            self.clock = flight.lands
            if flight.answers:
                step.arrived.append(flight)
            else:
                step.dropped.append(flight.client_id)
                self.free[flight.client_id] = True
        return step

    def arrivals(self, server_round: int, draw: Draw, sent: list[Assignment]) -> Arrivals:
        assert isinstance(draw, Buffer)
        arrivals = self.end_step(draw)
        noted = {"clock": self.clock, "dropped": sorted(draw.dropped), **arrivals.noted}
        return replace(arrivals, noted=noted)

    def discount(self, server_round: int, due: Sequence[Assignment], replies: Replies) -> Replies:
        strategy, sent = self.strategy, {each.client_id: each.instruction for each in due}
        for reply in replies:
            # A malformed update is left as it is, so that the strategy can report its fault.
            if isinstance(reply, Update) and not find_misfit(reply, strategy.weights, {}):
                start, tensors = sent[reply.client_id], reply.to(strategy.device).tensors
                tensors = strategy.discounted(tensors, start.tensors, server_round - start.round)
                reply = replace(reply, tensors=tensors)
            yield reply

    def conclude(self, report: RoundReport) -> None:
        self._failures = 0 if report.answered else self._failures + len(report.failed)

    def begin_step(self, server_round: int, available: Available) -> Buffer:
        offline = np.empty(0, int) if available is None else np.flatnonzero(self.free & ~available)
        self.free[offline] = False
        rng = generator(self.strategy.seed, "cohort", server_round)
        return Buffer(round=server_round, rng=rng, offline=offline)

    def take_off(self, step: Buffer) -> None:
        """Start clients on the current model, until `concurrency` of them are in flight."""
        strategy = self.strategy
        if not (places := strategy.concurrency - len(self.flying)):
            return
        for client_id in strategy.draw_among_free(step.round, places, step.rng, self.free):
            if step.round not in self._models:
                self._keep(strategy.cohort_instruction(step.round))
            asked = Assignment(client_id, self._models[step.round])
            seconds, answers = self.wait_for(step.round, asked, step.dropped.count(client_id))
            flight = Flight(self.clock + seconds, step.rng.random(), client_id, step.round, answers)
            heapq.heappush(self.flying, flight)
            self.free[client_id] = False
            step.assignments.append(asked)

    def end_step(self, step: Buffer) -> Arrivals:
        arrived = sorted(step.arrived, key=lambda each: each.client_id)
        due = [self.assignment_of(flight) for flight in arrived]
        self.strategy.take_arrivals(
            step.round, {flight.client_id: flight.round for flight in arrived}
        )
        self.free[self.strategy.cohort] = self.free[step.offline] = True
        for unused in self._models.keys() - {each.round for each in self.flying if each.answers}:
            del self._models[unused], self._stored[unused]
        late = [step.round - flight.round for flight in arrived]
        may_fail = len(due) == 1 and self._failures + 1 < _MOST_FAILURES
        return Arrivals(due, {"staleness": fmean(late)} if late else {}, may_fail=may_fail)

    def assignment_of(self, flight: Flight) -> Assignment:
        return self.strategy.assign(flight.client_id, self._models[flight.round])

    def _keep(self, model: Instruction) -> None:
        self._models[model.round] = model
        own = {"tensors": changing(model.tensors), "extras": model.extras, "config": model.config}
        self._stored[model.round] = Unchanging(own)

    def state_dict(self) -> dict[str, Any]:
        flights = np.array(list(zip(*self.flying, strict=True)), float).reshape(5, -1)
        counts = {"clock": self.clock, "failures": self._failures}
        return {**counts, "flights": flights, "models": dict(self._stored)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.clock, self._failures, strategy = state["clock"], state["failures"], self.strategy
        self.flying = [
            Flight(lands, lot, int(client_id), int(sent), bool(answers))
            for lands, lot, client_id, sent, answers in state["flights"].T.tolist()
        ]
        self.free[:] = True
        self.free[[flight.client_id for flight in self.flying]] = False
        self._models, self._stored = {}, {}
        for number, own in state["models"].items():
            tensors = pack(own["tensors"], strategy.layout, frozen_in(strategy.weights))
            self._keep(Instruction(number, tensors, own["extras"], own["config"]))
