"""A strategy's round with the transforms and the clock around it, if there are any.

plan:    draw → encode down → who answers when → count ε
absorb:  decode → discount what is stale → the strategy → compress its step
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from clients.engine import streams
from clients.protocol import Assignment, Failure, Tensors, Update
from clients.transforms.codec import nbytes
from clients.transforms.noise import NoiseSource
from clients.transforms.uplink import Uplink
from clients.update_stack import StackReply, UpdateStack
from clients.vector import Vector, changing, float_sums
from strategies.base import RoundReport, TensorStrategy
from strategies.composed import ComposedStrategy
from strategies.parts import Federation, Part
from strategies.stacked import aggregate_stacks, takes_stacks
from strategies.timing.schedule import Plan, Replies, Schedule
from strategies.transforms.downlink import Downlink
from strategies.transforms.ledger import ExampleLedger, Ledger

_KEY = "__transforms__"
_GROUP_BYTES = 2**30

Withheld = dict[int, tuple[dict[str, float], int]]
"""By client: the logs that the strategy has not been shown, and the number of examples."""


class Chain:
    def __init__(
        self,
        strategy: TensorStrategy,
        schedule: Schedule,
        uplink: Uplink | None,
        downlink: Downlink | None,
        ledger: Ledger | None,
        noise_source: NoiseSource,
    ) -> None:
        self.strategy, self.schedule, self.noise_source = strategy, schedule, noise_source
        self.uplink, self.downlink, self.ledger = uplink, downlink, ledger

    def start(self, sizes: Sequence[int] | None) -> None:
        strategy = self.strategy
        if self.ledger is not None:
            strategy.poller = strategy._asker = _refuse_poll
        known = np.zeros(strategy.clients, np.int64) if sizes is None else np.array(sizes, np.int64)
        self.schedule.prepare(known)
        strategy.start(sizes)
        for part in self._parts().values():
            part.start(Federation(known, strategy.seed, strategy.layout))

    def plan(self, server_round: int) -> Plan:
        spent: dict[str, Any] = {}

        def encode(sent: list[Assignment]) -> list[Assignment]:
            return self.downlink.shorten(sent, self.strategy.weights) if self.downlink else sent

        def hand_over(due: list[Assignment]) -> list[Assignment]:
            if self.ledger is None:
                return due
            spent.update(self.ledger.enter(server_round, [each.client_id for each in due]))
            return self.ledger.instruct(due)

        plan = self.schedule.plan(server_round, encode, hand_over)
        return replace(plan, noted=plan.noted | spent)

    def absorb(self, server_round: int, due: Sequence[Assignment], replies: Replies) -> RoundReport:
        strategy, old = self.strategy, self.strategy.weights
        withheld: Withheld = {}
        given = replies
        if self.uplink is not None:
            replies = _decoded(self.uplink, due, replies)
        if (replies := self.schedule.absorb(server_round, due, replies)) is not given:
            replies = _checked_together(strategy, iter(replies))
        if self.ledger is not None:
            replies = _without_logs(replies, withheld)
        return self._concluded(
            server_round, strategy.aggregate(server_round, replies), old, withheld
        )

    @property
    def takes_stacks(self) -> bool:
        """Whether nothing here or in the strategy has to see single updates."""
        return self.uplink is None and takes_stacks(self.strategy)

    def absorb_stacks(self, server_round: int, replies: Iterable[StackReply]) -> RoundReport:
        """`absorb` for a chain that `takes_stacks`."""
        strategy, old = self.strategy, self.strategy.weights
        assert isinstance(strategy, ComposedStrategy)
        withheld: Withheld = {}
        if self.ledger is not None:
            replies = _without_logs(replies, withheld)
        report = aggregate_stacks(strategy, server_round, replies)
        return self._concluded(server_round, report, old, withheld)

    def _concluded(
        self, server_round: int, report: RoundReport, old: Tensors, withheld: Withheld
    ) -> RoundReport:
        strategy = self.strategy
        self.schedule.conclude(report)
        for logs, examples in (withheld[k] for k in report.answered if k in withheld):
            for name, value in logs.items():
                report.log(name, value, examples)
        if self.downlink is not None:
            new = strategy.weights
            strategy.weights = self.downlink.step(server_round, old, new, report.answered)
        return report

    def client_records(self) -> dict[str, NDArray[Any]]:
        records, everyone = dict(self.strategy.client_records()), range(self.strategy.clients)
        if self.uplink is not None and (attackers := self.uplink.attackers):
            records["attacker"] = np.array([client_id in attackers for client_id in everyone])
        if isinstance(self.ledger, ExampleLedger):
            records["epsilon"] = np.array(list(map(self.ledger.spent_by, everyone)))
        return records

    def state_dict(self) -> dict[str, Any]:
        own = {kind: part.state_dict() for kind, part in self._parts().items()}
        return self.strategy.state_dict() | ({_KEY: own} if own else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.strategy.load_state_dict({key: state[key] for key in state if key != _KEY})
        for kind, part in self._parts().items():
            part.load_state_dict(state[_KEY][kind])

    def _parts(self) -> dict[str, Part]:
        kinds = ("downlink", "ledger", *["schedule"] * bool(self.schedule.devices))
        return {kind: part for kind in kinds if (part := getattr(self, kind)) is not None}


def _refuse_poll(asked: list[Assignment]) -> NoReturn:
    raise ValueError("privacy does not cover the clients' losses, so no strategy may poll them")


def _decoded(
    uplink: Uplink, assignments: Sequence[Assignment], replies: Replies
) -> Iterator[Update | Failure]:
    sent = {each.client_id: each.instruction for each in assignments}
    for reply in replies:
        yield uplink.receive(sent[reply.client_id], reply) if isinstance(reply, Update) else reply


def _checked_together(strategy: TensorStrategy, replies: Iterator[Update | Failure]) -> Replies:
    """Whether a group's updates are finite costs a GPU one wait, where each would cost its own."""
    if not streams.has_graphs(strategy.device):
        yield from replies
    size = max(_GROUP_BYTES // max(nbytes(changing(strategy.weights)), 1), 1)
    while group := list(islice(replies, size)):
        updates = [each.to(strategy.device) if isinstance(each, Update) else each for each in group]
        packed = [
            t for u in updates if isinstance(t := getattr(u, "tensors", None), Vector) and t.parts
        ]
        sums = [torch.stack(float_sums(each)).sum() for each in packed]
        for vector, total in zip(packed, torch.stack(sums).tolist() if sums else [], strict=True):
            if math.isfinite(total):
                vector.note_finite()
        yield from updates


def _without_logs(replies: Iterable[Any], withheld: Withheld) -> Iterator[Any]:
    """They have no noise, so nothing that makes the model may see them."""
    for reply in replies:
        if isinstance(reply, Update):
            withheld[reply.client_id] = reply.logs, reply.examples
            reply = replace(reply, logs={})
        elif isinstance(reply, UpdateStack):
            each = zip(reply.logs, reply.examples, strict=True)
            withheld.update(zip(reply.client_ids, each, strict=True))
            reply = replace(reply, logs=[{}] * len(reply))
        yield reply
