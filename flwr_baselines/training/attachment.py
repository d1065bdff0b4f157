"""A strategy, connected to the runtime that reaches its clients."""

from collections.abc import Iterator
from functools import partial

from clients.protocol import POLL, Assignment, Failure, Update, bytes_in
from clients.vector import frozen_in
from clients.weights import pack_apart
from flwr_baselines.assembly.building.scores import ScorePlan
from flwr_baselines.assembly.refusals.checks import needs_server_set
from flwr_baselines.runtimes.base import Runtime
from flwr_baselines.storage.checkpoints import Progress
from flwr_baselines.storage.trees import copy_tree
from strategies import ComposedStrategy, ServerSet
from strategies.round import Chain
from strategies.timing.schedule import bytes_down


class Attachment:
    """It counts the bytes of the strategy's polls and questions."""

    def __init__(self, chain: Chain, runtime: Runtime, plan: ScorePlan) -> None:
        self._chain, self._runtime, self._plan = chain, runtime, plan
        self._bytes_up = self._bytes_down = 0

    def start(self) -> None:
        strategy, runtime = self._chain.strategy, self._runtime
        strategy.proxies, sizes = runtime.meet()
        strategy.poller, strategy._asker = self._poll, self._ask
        if isinstance(strategy, ComposedStrategy) and needs_server_set(strategy):
            logits = partial(runtime.predict, split="server")
            labels, task = self._plan.labels["server"], self._plan.task
            labels = labels[labels >= 0] if task.targets == "token" else labels
            has_classes = task.targets in ("class", "token")
            strategy.server_set = ServerSet(labels, logits, None if has_classes else task)
        self._chain.start(sizes)
        if self._plan.clients_count_for_themselves:
            strategy.sizes = None

    def go_back_to(self, progress: Progress) -> None:
        strategy, start = self._chain.strategy, self._chain.strategy.weights
        # A stored run may lack a buffer that was not known to change then.
        saved = start | progress.weights if start.keys() - progress.weights else progress.weights
        strategy.weights = pack_apart(saved, strategy.layout, frozen_in(start))
        self._chain.load_state_dict(copy_tree(progress.strategy))

    def take_bytes(self) -> tuple[int, int]:
        """Up and down, since the last call."""
        counted, self._bytes_up, self._bytes_down = (self._bytes_up, self._bytes_down), 0, 0
        return counted

    def _poll(self, asked: list[Assignment]) -> dict[int, float]:
        self._bytes_down += bytes_down(asked)
        found = self._runtime.assess(asked)
        return {k: tallies[POLL].loss for k, tallies in found.items() if POLL in tallies}

    def _ask(self, asked: list[Assignment]) -> Iterator[Update | Failure]:
        self._bytes_down += bytes_down(asked)
        for reply in self._runtime.ask(asked):
            self._bytes_up += bytes_in(reply) if isinstance(reply, Update) else 0
            yield reply
