"""Holds every client's examples, and the splits that a global model is scored on."""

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
    """The examples of all clients together. Each client's examples are rows of this pool."""
    test: Examples
    partition: Partition
    pooled: bool = False
    """Whether a client trains on the examples of all clients together."""
    poisoned: Mapping[int, Examples] = field(default_factory=dict)
    """By client id, the poisoned examples that an attacker trains on in place of its own."""
    triggered: Examples | None = None
    """Test examples with the backdoor's trigger, on which the attack's success is scored."""

    def of_client(self, client_id: int) -> tuple[Examples, Examples, Examples]:
        """Returns the client's training examples, its hold-out and its test share."""
        share = self.partition.clients[client_id]
        rows = self._all_training_rows if self.pooled else share.train
        train = self.poisoned.get(client_id) or replace(self.pool, indices=rows)
        holdout, test = (replace(self.pool, indices=own) for own in (share.holdout, share.test))
        return train, holdout, test

    def shares(self, client_ids: Sequence[int]) -> Shares | None:
        """Returns the clients' training examples as rows of the one pool.

        Returns None if the data is pooled, or if any of these clients trains on poisoned examples.
        """
        if self.pooled or not self.poisoned.keys().isdisjoint(client_ids):
            return None
        return Shares(self.pool, [self.partition.clients[k].train for k in client_ids])

    def splits(self) -> dict[str, Examples]:
        """Returns the splits that a global model is run on, by name.

        The clients' hold-outs are joined in client order.
        """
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
    """Wraps the server's own examples as the `ServerSet` that strategies and filters use.

    `logits` runs models on the examples. That needs a runtime, so the argument is left out until
    the run has a runtime.
    """
    kind, labels = task.target_kind, as_in_a_batch(examples.own_labels)
    return ServerSet(
        labels=kind.labels_for_filter(labels),
        logits=logits or (lambda models: labels[:0]),
        task=None if kind.scored_by_softmax else task,
        batches=partial(batches_in_order, examples),
        examples=examples,
    )
