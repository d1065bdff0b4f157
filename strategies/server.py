"""A strategy with what a run puts around it: the clock, transforms and privacy accounting."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from clients import devices
from clients.protocol import Assignment, Failure, Update
from clients.transforms.fixed_point import FixedPoint
from clients.transforms.noise import NoiseSource
from clients.transforms.uplink import Uplink
from strategies.base import TensorStrategy
from strategies.connection import Connection
from strategies.parts import Federation, Part
from strategies.screening import checked_in_groups
from strategies.stacked import takes_stacks
from strategies.timing.schedule import Replies, Schedule
from strategies.transforms.downlink import Downlink
from strategies.transforms.ledger import ExampleLedger, Ledger
from strategies.transforms.secure_sum import SecureSum
from strategies.transforms.traffic import Traffic

_KEY = "__transforms__"


@dataclass(frozen=True)
class Server:
    """All of the server's state. `run_round` advances it."""

    strategy: TensorStrategy
    schedule: Schedule
    uplink: Uplink | None
    downlink: Downlink
    ledger: Ledger
    noise_source: NoiseSource
    traffic: Traffic = field(default_factory=Traffic)
    fixed_point: FixedPoint | None = None
    """Under secure aggregation, how updates are encoded as integers."""

    @property
    def is_private(self) -> bool:
        return self.ledger.level is not None

    @property
    def takes_stacks(self) -> bool:
        """Whether updates may come in stacks, because nothing needs to see them one by one."""
        return self.uplink is None and self.fixed_point is None and takes_stacks(self.strategy)

    def start(self, connection: Connection) -> None:
        """Start all parts once the clients are known, before round 1 and `load_state_dict`."""
        strategy, sizes = self.strategy, connection.sizes
        known = np.zeros(strategy.clients, np.int64) if sizes is None else np.array(sizes, np.int64)
        if self.is_private:
            connection = replace(connection, poll=_refuse_poll, ask=_refuse_poll)
        for part in self._parts().values():
            part.start(Federation(known, strategy.seed, strategy.layout))
        strategy.start_with(replace(connection, round_seconds=self.schedule.round_seconds(known)))

    def secure_sum(self, server_round: int, assignments: Sequence[Assignment]) -> SecureSum | None:
        """Under secure aggregation, the empty sum that those clients' updates are to go into."""
        if self.fixed_point is None:
            return None
        return SecureSum.planned(self.strategy, self.fixed_point, server_round, assignments)

    def decode(self, due: Sequence[Assignment], replies: Replies) -> Replies:
        """Decode compressed updates into named tensors. A malformed one becomes a `Failure`."""
        return replies if self.uplink is None else _decoded(self.uplink, due, replies)

    def check_finite(self, replies: Replies) -> Replies:
        """On a GPU, check in groups that the decoded or discounted updates are finite.

        The training engine has checked its own updates, but not the ones that the server rebuilds.
        """
        strategy, made_here = self.strategy, self.uplink is not None or self.schedule.discounts
        if made_here and devices.has_graphs(strategy.device):
            return checked_in_groups(replies, strategy.weights, strategy.device)
        return replies

    def client_records(self) -> dict[str, NDArray[Any]]:
        """Columns with one value for each client, for the run folder."""
        records, everyone = dict(self.strategy.client_records()), range(self.strategy.clients)
        if self.uplink is not None and (attackers := self.uplink.attackers):
            records["attacker"] = np.array([client_id in attackers for client_id in everyone])
        if isinstance(self.ledger, ExampleLedger):
            records["epsilon"] = np.array(list(map(self.ledger.spent_by, everyone)))
        return records

    def state_dict(self) -> dict[str, Any]:
        """Return all state that lasts across rounds, except the strategy's weights."""
        states = {kind: part.state_dict() for kind, part in self._parts().items()}
        own = {kind: state for kind, state in states.items() if state}
        return self.strategy.state_dict() | ({_KEY: own} if own else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.strategy.load_state_dict({key: state[key] for key in state if key != _KEY})
        for kind, part in self._parts().items():
            part.load_state_dict(state.get(_KEY, {}).get(kind, {}))

    def _parts(self) -> dict[str, Part]:
        return {
            "downlink": self.downlink,
            "ledger": self.ledger,
            "schedule": self.schedule,
            "traffic": self.traffic,
        }


def _refuse_poll(asked: list[Assignment]) -> NoReturn:
    raise ValueError("privacy does not cover the clients' losses, so no strategy may poll them")


def _decoded(
    uplink: Uplink, assignments: Sequence[Assignment], replies: Replies
) -> Iterator[Update | Failure]:
    sent = {each.client_id: each.instruction for each in assignments}
    for reply in replies:
        yield uplink.receive(sent[reply.client_id], reply) if isinstance(reply, Update) else reply
