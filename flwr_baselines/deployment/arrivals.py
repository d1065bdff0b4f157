"""Implements `deployment.arrival: real`: an asynchronous method takes updates as they arrive.

Their order then depends on the network and the sites, so the run is not reproducible.
"""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

from clients.protocol import Assignment, Failure, Update
from flwr_baselines.runtimes.base import Absence
from strategies import AsyncStrategy
from strategies.timing.devices import Devices
from strategies.timing.flights import Buffer, Flights
from strategies.timing.schedule import Arrivals, Available, Draw
from strategies.transforms.ledger import Ledger

Launch = Callable[[Assignment], Future[Update | Failure]]


@dataclass(kw_only=True)
class _BufferWithReplies(Buffer):
    replies: list[Update | Failure] = field(default_factory=list)


class RealFlights(Flights):
    """An asynchronous schedule that follows real arrivals instead of a simulated clock.

    A client starts training as soon as it is dispatched, so that is when it is entered in the
    privacy ledger.
    """

    def __init__(
        self, strategy: AsyncStrategy, devices: Devices, ledger: Ledger, launch: Launch
    ) -> None:
        super().__init__(strategy, devices)
        self._ledger, self._launch = ledger, launch
        self._awaited: dict[int, Future[Update | Failure]] = {}

    def draw(self, server_round: int, available: Available) -> Buffer:
        step = _BufferWithReplies(**vars(self.begin_step(server_round, available)))
        while len(step.arrived) < self.strategy.buffer:
            self.take_off(step)
            # After a resume, the clients that were still training are asked again.
            for flight in (each for each in self.flying if each.client_id not in self._awaited):
                (assignment,), _ = self._ledger.enter(server_round, [self.assignment_of(flight)])
                self._awaited[flight.client_id] = self._launch(assignment)
            if not self.flying:
                break
            wait(self._awaited.values(), return_when=FIRST_COMPLETED)
            landed = (each for each in self.flying if self._awaited[each.client_id].done())
            self.flying.remove(flight := min(landed, key=lambda each: each.round))
            step.replies.append(reply := self._awaited.pop(flight.client_id).result())
            if isinstance(reply, Absence):  # This client is not drawn again in this step.
                step.dropped.append(flight.client_id)
            else:
                step.arrived.append(flight)
        self.free[step.dropped] = True
        return step

    def arrivals(self, server_round: int, draw: Draw, sent: list[Assignment]) -> Arrivals:
        assert isinstance(draw, _BufferWithReplies)
        replies = sorted(draw.replies, key=lambda each: each.client_id)
        return replace(self.end_step(draw), replies=replies)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._awaited = {}
