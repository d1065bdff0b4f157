"""Who trains in a synchronous round: everyone who is drawn, or those who would answer in time."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.protocol import Assignment, Failure, Update, generator, model_bytes
from strategies.base import RoundReport, TensorStrategy
from strategies.parts import Federation, Part
from strategies.timing.devices import Devices

Available = NDArray[np.bool_] | None
"""For each client, whether it can be reached. None if all can."""
Replies = Iterable[Update | Failure]


@dataclass
class Draw:
    """The clients that are sent a model in this round."""

    assignments: list[Assignment] = field(default_factory=list)
    dropped: list[int] = field(default_factory=list)
    """The clients that were drawn, but are already known not to answer."""


@dataclass(frozen=True)
class Arrivals:
    """The clients whose updates count in this round."""

    due: list[Assignment]
    """What each of these clients was asked to do, in id order."""
    noted: dict[str, Any] = field(default_factory=dict)
    """Values to add to the round's line of metrics."""
    replies: list[Update | Failure] | None = None
    """The clients' replies, if they have already arrived."""
    may_fail: bool = False
    """Whether the run goes on even if all of these clients fail."""

    @property
    def to_train(self) -> list[Assignment]:
        return self.due if self.replies is None else []


def upload_bytes(strategy: TensorStrategy) -> NDArray[np.int64]:
    """Return the bytes of the models that each client sends in a round.

    A client receives about as many bytes as it sends.
    """
    kinds = range(max(len(strategy.client_networks), 1))
    sizes = [model_bytes(strategy.update_form(k), strategy.layout_of(k)) for k in kinds]
    copies = np.array(list(map(strategy.copies_uploaded, range(strategy.clients))), np.int64)
    return np.resize(np.array(sizes, np.int64), strategy.clients) * copies


class Schedule(Part):
    """The schedule without a clock: all clients are available, and all answer in time."""

    devices: Devices | None = None
    discounts = False
    """Whether `discount` changes updates."""

    def __init__(self, strategy: TensorStrategy) -> None:
        self.strategy = strategy

    def round_seconds(self, sizes: NDArray[np.int64]) -> NDArray[np.float64] | None:
        """How long each client would take for a round, if there is a clock."""
        return None

    def available(self, server_round: int) -> Available:
        return self.devices.online(server_round) if self.devices else None

    def draw(self, server_round: int, available: Available) -> Draw:
        return Draw(self.strategy.plan(server_round))

    def arrivals(self, server_round: int, draw: Draw, sent: list[Assignment]) -> Arrivals:
        """Decide whose updates count in this round.

        `sent` holds the draw's assignments in the form in which they travel, perhaps compressed.
        """
        return Arrivals(sent)

    def discount(self, server_round: int, due: Sequence[Assignment], replies: Replies) -> Replies:
        """Return the decoded replies for the strategy, with any stale updates discounted."""
        return replies

    def conclude(self, report: RoundReport) -> None:
        """Called after the server's step."""


class Clocked(Schedule):
    remembered = ("clock",)
    devices: Devices

    def __init__(self, strategy: TensorStrategy, devices: Devices) -> None:
        super().__init__(strategy)
        self.devices, self.clock = devices, 0.0

    def start(self, federation: Federation) -> None:
        super().start(federation)
        self._seconds_after_receipt = self.devices.seconds_after_receipt(federation.sizes)

    def round_seconds(self, sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        return (
            self.devices.seconds_after_receipt(sizes)
            + upload_bytes(self.strategy) / self.devices.down
        )

    def wait_for(self, server_round: int, each: Assignment, attempt: int = 0) -> tuple[float, bool]:
        """Return how long the server waits for a client, and whether the client answers."""
        devices = self.devices
        seconds = devices.seconds_to_receive(each, self.strategy.layout)
        seconds += float(self._seconds_after_receipt[each.client_id])
        if seconds > devices.deadline or devices.drops_out(server_round, each.client_id, attempt):
            return seconds if devices.deadline == math.inf else devices.deadline, False
        return seconds, True


class Synchronous(Clocked):
    """Rounds that end with the last answer they need, or when no further answer can come."""

    def __init__(self, strategy: TensorStrategy, devices: Devices, over_select: float) -> None:
        super().__init__(strategy, devices)
        self._wanted = math.inf if over_select == 1 else strategy.clients_per_round
        drawn = math.ceil(strategy.clients_per_round * Fraction(str(over_select)))
        self._drawn = min(drawn, strategy.clients)

    def draw(self, server_round: int, available: Available) -> Draw:
        drawn = self.strategy.plan_among(server_round, available, self._drawn)
        if available is None:
            return Draw(drawn)
        reached = [each for each in drawn if available[each.client_id]]
        return Draw(reached, [each.client_id for each in drawn if not available[each.client_id]])

    def arrivals(self, server_round: int, draw: Draw, sent: list[Assignment]) -> Arrivals:
        answers = [self.wait_for(server_round, each) for each in sent]
        # Ties must not always go to the lower id.
        order = generator(self.strategy.seed, "arrival", server_round).permutation(len(sent))
        times = np.array([seconds for seconds, _ in answers])
        kept, count, waited, draws = set(), 0, 0.0, Counter(self.strategy.cohort)
        for place in order[np.argsort(times[order], kind="stable")]:
            if count >= self._wanted:
                break
            waited, answered = answers[place]
            if answered:
                kept.add(client_id := sent[place].client_id)
                count += draws[client_id]
        self.clock += waited
        dropped = {*draw.dropped, *(each.client_id for each in sent)} - kept
        noted = {"clock": self.clock, "dropped": sorted(dropped)}
        return Arrivals([each for each in sent if each.client_id in kept], noted)
