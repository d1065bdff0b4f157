"""The examples of every client, and of the splits that a global model is scored on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from clients import Examples, Task, Tensors
from clients.engine.stack_batches import Shares
from clients.examples import as_in_a_batch, batches_in_order
from clients.tasks.for_filter import ForFilter
from partitions import Partition
from strategies import ServerSet


@dataclass(frozen=True)
class ClientData:
    pool: Examples
    """All that the clients hold. Each client's examples are rows of it."""
    test: Examples
    partition: Partition
    pooled: bool = False
    """Whether a client trains on the examples of all clients together."""
    poisoned: Mapping[int, Examples] = field(default_factory=dict)
    """By id, what an attacker trains on in place of its own examples."""
    triggered: Examples | None = None
    """What a backdoor's success is scored on."""

    def of_client(self, client_id: int) -> tuple[Examples, Examples, Examples]:
        """Its training examples, its hold-out and its test share."""
        share = self.partition.clients[client_id]
        rows = self._all_training_rows if self.pooled else share.train
        train = self.poisoned.get(client_id) or replace(self.pool, indices=rows)
        holdout, test = (replace(self.pool, indices=own) for own in (share.holdout, share.test))
        return train, holdout, test

    def shares(self, client_ids: Sequence[int]) -> Shares | None:
        """Those clients' training examples, unless one of them has a dataset of its own."""
        if self.pooled or not self.poisoned.keys().isdisjoint(client_ids):
            return None
        return Shares(self.pool, [self.partition.clients[k].train for k in client_ids])

    def splits(self) -> dict[str, Examples]:
        """What a global model is run on. The hold-outs are joined in client order."""
        holdouts = np.concatenate([share.holdout for share in self.partition.clients])
        for_filter = ForFilter(self.pool.task)
        splits = {
            "holdout": replace(self.pool, indices=holdouts),
            "server": replace(self.pool, indices=self.partition.server, task=for_filter),
            "test": replace(self.test, indices=np.arange(len(self.test))),
        }
        if unseen := self.partition.unseen:
            splits["unseen"] = replace(self.pool, indices=np.concatenate(list(unseen.values())))
        return splits | ({"triggered": self.triggered} if self.triggered else {})

    @cached_property
    def _all_training_rows(self) -> NDArray[np.int64]:
        return np.concatenate([share.train for share in self.partition.clients])


def server_set_of(
    examples: Examples, task: Task, logits: Callable[[Sequence[Tensors]], Tensor] | None = None
) -> ServerSet:
    """`logits` needs a runtime, so it is missing until a run has one."""
    kind, labels = task.target_kind, as_in_a_batch(examples.own_labels)
    return ServerSet(
        labels=kind.labels_for_filter(labels),
        logits=logits or (lambda models: labels[:0]),
        task=None if kind.scored_by_softmax else task,
        batches=partial(batches_in_order, examples),
        examples=examples,
    )
