"""The link between a server and the runtime that reaches its clients. It counts the bytes."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from clients.protocol import (
    AFTER_TRAINING,
    POLL,
    Assignment,
    Failure,
    Update,
    bytes_in,
    model_bytes,
)
from clients.update_stack import StackReply, UpdateStack
from clients.vector import frozen_in
from clients.weights import pack_apart
from flwr_baselines.assembly.building.client_data import server_set_of
from flwr_baselines.assembly.building.scores import ScorePlan
from flwr_baselines.runtimes.base import Runtime
from flwr_baselines.storage.checkpoints import Progress
from flwr_baselines.storage.trees import copy_tree
from flwr_baselines.training.profile import Profile
from strategies import ServerSet
from strategies.connection import Connection
from strategies.server import Server
from strategies.transforms.secure_sum import SecureSum


class ClientLink:
    """The `Clients` that `run_round` uses. A strategy's polls and questions pass through it too."""

    def __init__(self, server: Server, runtime: Runtime, plan: ScorePlan, profile: Profile) -> None:
        self._server, self._runtime, self._plan, self._profile = server, runtime, plan, profile
        self._layout = server.strategy.layout
        self._bytes_up = self._bytes_down = 0
        self._tallies: dict[int, Tensor] = {}

    def start(self, scratch_folder: Path | None = None) -> None:
        """Wait for the clients, and start the server with them."""
        proxies, sizes = self._runtime.meet()
        connection = Connection(
            proxies=proxies,
            sizes=sizes,
            poll=self._poll,
            ask=self._ask,
            server_set=self._server_set(),
            clients_count_for_themselves=self._plan.clients_count_for_themselves,
            scratch_folder=scratch_folder,
        )
        self._server.start(connection)

    def go_back_to(self, progress: Progress) -> None:
        strategy, start = self._server.strategy, self._server.strategy.weights
        # A checkpoint may lack a buffer that was thought to be constant when it was saved. Such a
        # buffer keeps its initial value.
        saved = start | progress.weights if start.keys() - progress.weights else progress.weights
        strategy.adopt_weights(pack_apart(saved, self._layout, frozen_in(start)))
        self._server.load_state_dict(copy_tree(progress.strategy))
        self._tallies = {}

    def can_stack(self, assignments: Sequence[Assignment]) -> bool:
        return self._runtime.can_stack(assignments)

    def train(self, assignments: Sequence[Assignment], in_stacks: bool) -> Iterator[StackReply]:
        self._profile.move_on_to("aggregation")
        train = self._runtime.train_in_stacks if in_stacks else self._runtime.train
        return self._profile.waiting_for(train(assignments))

    def train_into_sum(
        self, assignments: Sequence[Assignment], total: SecureSum
    ) -> Iterator[Update | Failure]:
        def receipts() -> Iterator[Update | Failure]:
            skipped = total.too_small()
            yield from (
                self._runtime.train_into_sum(assignments, total) if skipped is None else skipped
            )
            self._bytes_up += total.bytes_up
            self._bytes_down += total.bytes_down

        self._profile.move_on_to("aggregation")
        return self._profile.waiting_for(receipts())

    def receive(self, replies: Iterable[Any]) -> Iterator[Any]:
        """Count the replies' bytes, and remove the after-training tallies from them.

        Those tallies are for the run's records, not for the strategy.
        """
        for reply in replies:
            if isinstance(reply, UpdateStack):
                self._bytes_up += model_bytes(reply.tensors, self._layout)
            elif isinstance(reply, Update):
                self._bytes_up += bytes_in(reply, self._layout)
                if AFTER_TRAINING in reply.extras:
                    self._tallies[reply.client_id] = reply.extras.pop(AFTER_TRAINING)
            yield reply

    def take_bytes(self) -> tuple[int, int]:
        """Return the bytes up and down since the last call, and reset the counts.

        Bytes up cover every reply. Bytes down cover only polls and questions.
        """
        counted, self._bytes_up, self._bytes_down = (self._bytes_up, self._bytes_down), 0, 0
        return counted

    def take_tallies(self) -> dict[int, Tensor]:
        """Return and clear the clients' counts of examples and correct answers after training."""
        tallies, self._tallies = self._tallies, {}
        return tallies

    def _server_set(self) -> ServerSet | None:
        if not (examples := self._plan.splits["server"]):
            return None
        return server_set_of(
            examples, self._plan.task, partial(self._runtime.predict, split="server")
        )

    def _poll(self, asked: list[Assignment]) -> dict[int, float]:
        self._bytes_down += self._server.traffic.size_of(asked)
        found = self._runtime.assess(asked)
        return {k: tallies[POLL].loss for k, tallies in found.items() if POLL in tallies}

    def _ask(self, asked: list[Assignment]) -> Iterator[Update | Failure]:
        self._bytes_down += self._server.traffic.size_of(asked)
        for reply in self._runtime.ask(asked):
            if isinstance(reply, Update):
                self._bytes_up += bytes_in(reply, self._layout)
            yield reply
