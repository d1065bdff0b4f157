"""One round of federated learning, from top to bottom. Every runtime runs this function.

The replies are a stream: each update passes all of its stages before the next one is read.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

from clients.protocol import Assignment
from strategies.base import RoundReport
from strategies.server import Server
from strategies.stacked import aggregate_stacks
from strategies.timing.schedule import Arrivals
from strategies.transforms.secure_sum import SecureSum
from strategies.transforms.withheld_logs import WithheldLogs


class Clients(Protocol):
    """The clients as a round sees them, wherever they run."""

    def can_stack(self, assignments: Sequence[Assignment]) -> bool:
        """Whether many of these clients could answer in one `UpdateStack`."""

    def train(self, assignments: Sequence[Assignment], in_stacks: bool) -> Iterator[Any]:
        """Train the clients, and yield their transformed, compressed replies in id order."""

    def train_into_sum(self, assignments: Sequence[Assignment], total: SecureSum) -> Iterator[Any]:
        """Like `train`, but the updates are added to `total`, and the replies have no tensors."""

    def receive(self, replies: Iterable[Any]) -> Iterator[Any]:
        """Pass the replies on, and count their bytes as they cross the wire."""


@dataclass(frozen=True)
class Outcome:
    report: RoundReport
    arrivals: Arrivals
    privacy: dict[str, Any]
    """The privacy budget ε that has been spent so far, for the round's line of metrics."""
    bytes_down: int
    """The bytes sent to the clients, including clients that do not answer in this round."""


def run_round(server: Server, clients: Clients, server_round: int) -> Outcome:
    """Advance the server by one round."""
    strategy, schedule = server.strategy, server.schedule

    # 1. Who is available.
    available = schedule.available(server_round)

    # 2. Draw the cohort, and decide what each client gets.
    draw = schedule.draw(server_round, available)
    old_weights = strategy.weights

    # 3. Encode it.
    sent = server.downlink.encode(draw.assignments, old_weights)
    bytes_down = server.traffic.count(sent)

    # 4. Who arrives in time. The clock knows that beforehand, so nobody trains in vain.
    arrivals = schedule.arrivals(server_round, draw, sent)

    # 5. Count what their training spends of the privacy budget.
    assignments, privacy = server.ledger.enter(server_round, arrivals.to_train)

    # 6. Local training, and 7. each client's transforms.
    in_stacks = server.takes_stacks and clients.can_stack(assignments)
    secure_sum = server.secure_sum(server_round, assignments)
    if secure_sum is None:
        trained = clients.train(assignments, in_stacks)
    else:
        trained = clients.train_into_sum(assignments, secure_sum)

    # 8. The wire.
    replies = clients.receive(chain(arrivals.replies or (), trained))

    # 9. Decode, and 10. discount what is stale.
    decoded = server.decode(arrivals.due, replies)
    discounted = schedule.discount(server_round, arrivals.due, decoded)

    # 11. Screen, 12. aggregate, and 13. take the server's step.
    logs = WithheldLogs(server.is_private)
    updates = logs.taken_from(server.check_finite(discounted))
    if secure_sum is not None:
        report = secure_sum.aggregate(strategy, updates)
    elif in_stacks:
        report = aggregate_stacks(strategy, server_round, updates)
    else:
        report = strategy.aggregate(server_round, updates)
    logs.add_to(report)
    schedule.conclude(report)

    # 14. The global model moves by what the clients will decode of that step.
    new_weights = server.downlink.step(server_round, old_weights, strategy.weights, report.answered)
    strategy.adopt_weights(new_weights)
    server.traffic.note_step(old_weights, new_weights)
    return Outcome(report, arrivals, privacy, bytes_down)
