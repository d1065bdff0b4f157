"""The server's half of secure aggregation, in which it sees a cohort's sum but no single update.

In a deployment the clients mask their updates, and the masks cancel in the sum. They cancel
exactly, so a simulation leaves them out and only adds the updates.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from clients.protocol import Assignment, Failure, Tensors, Update
from clients.transforms.fixed_point import FixedPoint, Summand
from clients.vector import copy_into
from strategies.base import RoundReport, TensorStrategy
from strategies.composed import ComposedStrategy
from strategies.screening import NotFinite
from strategies.transforms.dp_fedavg import PrivateMean

FEWEST = 3
"""The fewest clients in a sum. In a sum of two, each could work out the other's update."""

# What the protocol sends, in bytes: two public keys; two encrypted shares; and one plain share.
_KEYS, _SEALED_SHARES, _SHARE = 2 * 32, 12 + 2 * 16 + 16, 16


class Skipped(Failure):
    """The round has no sum, and must not be tried again with other clients."""


class LeftOver(Failure):
    """This client's update is valid, but too many of the other clients have failed."""


@dataclass(frozen=True)
class SumPlan:
    """What every client of the cohort is told."""

    round: int
    weights: dict[int, int]
    """Each client's weight in the sum, by client id."""
    clip: float | None = None

    @property
    def threshold(self) -> int:
        """The fewest clients that a sum may have."""
        return max(len(self.weights) // 2 + 1, FEWEST)

    def share_of(self, client_ids: Iterable[int]) -> float:
        return sum(self.weights[k] for k in client_ids) / sum(self.weights.values())


@dataclass
class SecureSum:
    """The secure sum of one round.

    A runtime fills `total`, and gives an `Update` without tensors for each client in the sum.
    """

    plan: SumPlan
    fixed_point: FixedPoint
    total: Summand = field(init=False)
    bytes_up: int = 0
    bytes_down: int = 0

    def __post_init__(self) -> None:
        self.total = self.fixed_point.zeros()

    @classmethod
    def planned(
        cls,
        strategy: TensorStrategy,
        fixed_point: FixedPoint,
        server_round: int,
        assignments: Sequence[Assignment],
    ) -> "SecureSum":
        assert isinstance(strategy, ComposedStrategy)
        draws, weighting = Counter(strategy.cohort), strategy.weighting
        weights = {each.client_id: draws[each.client_id] for each in assignments}
        if weighting.weighs_by_size:
            weights = {k: n * int(weighting.federation.sizes[k]) for k, n in weights.items()}
        clip = weighting.clip if isinstance(weighting, PrivateMean) else None
        return cls(SumPlan(server_round, weights, clip), fixed_point)

    def too_small(self) -> list[Update | Failure] | None:
        """Return a `Skipped` for each client if too few were drawn for a sum, or else None."""
        if (count := len(self.plan.weights)) >= FEWEST:
            return None
        reason = f"the round is skipped, since a secure sum needs {FEWEST} clients and has {count}"
        return [Skipped(client_id, reason) for client_id in self.plan.weights]

    def add_unmasked(
        self, assignments: Sequence[Assignment], replies: Iterable[Update | Failure]
    ) -> list[Update | Failure]:
        """Add the updates to `total` without masks, as a simulation does."""
        receipts: list[Update | Failure] = []
        for each, reply in zip(assignments, replies, strict=True):
            if isinstance(reply, Update):
                share = self.plan.share_of([reply.client_id])
                try:
                    summand = self.fixed_point.encode(
                        each.instruction, reply, share, self.plan.clip
                    )
                except FloatingPointError as error:
                    reply = Failure(reply.client_id, NotFinite(error))
                except ValueError as error:
                    reply = Failure(reply.client_id, str(error))
                else:
                    self.total.add(summand)
                    reply = replace(reply, tensors={})
            receipts.append(reply)
        return self.concluded(receipts)

    def concluded(self, receipts: list[Update | Failure]) -> list[Update | Failure]:
        """Count the protocol's bytes. If too few clients are left for a sum, fail them all."""
        members, summed = len(receipts), sum(isinstance(each, Update) for each in receipts)
        sealed = members * (members - 1) * _SEALED_SHARES
        self.bytes_up = members * _KEYS + sealed + summed * (self.total.nbytes + members * _SHARE)
        self.bytes_down = members * members * _KEYS + sealed
        if summed >= self.plan.threshold:
            return receipts
        reason = f"only {summed} clients are left, and the secure sum needs {self.plan.threshold}"
        return [LeftOver(r.client_id, reason) if isinstance(r, Update) else r for r in receipts]

    def aggregate(
        self, strategy: TensorStrategy, receipts: Iterable[Update | Failure]
    ) -> RoundReport:
        """Take the server's step from `total`."""
        assert isinstance(strategy, ComposedStrategy)
        report, server_round = RoundReport(), self.plan.round
        for each in sorted(receipts, key=lambda each: isinstance(each, LeftOver)):
            if isinstance(each, Failure):
                report.failed.append(each)
            else:
                strategy.note_answer(server_round, each, report)

        def combine(server_round: int, answered: Iterator[int], report: RoundReport) -> Tensors:
            def mean(floats: Tensors, counters: Tensors) -> Tensors:
                if isinstance(strategy.weighting, PrivateMean):
                    return self._with_noise(strategy.weighting, len(report.answered), floats)
                shares = self.plan.share_of(report.answered)
                found = self.fixed_point.mean(strategy.weights, self.total, shares)
                copy_into(counters, {name: found[name] for name in counters})
                return {name: found[name] for name in floats}

            return strategy.weights_from_mean(mean, report)

        return strategy.take_server_step(server_round, iter(report.answered), combine, report)

    def _with_noise(self, weighting: PrivateMean, count: int, current: Tensors) -> Tensors:
        total = self.total if count else self.fixed_point.zeros()
        # Each client's share was one over the cohort's size.
        summed = self.fixed_point.change_of_weights(total, self.plan.clip) * len(self.plan.weights)
        start = self.fixed_point.flattener.read(current)
        within = torch.tensor(int(total.buffers[-1]) - count / 2, dtype=start.dtype)
        return weighting.with_noise(
            summed.to(start.device), within.to(start.device), start, current
        )
