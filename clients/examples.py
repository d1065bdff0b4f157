"""A client's examples, and the batches cut from them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clients.settings import LocalTraining

Augmentation = Callable[[Tensor, np.random.Generator], Tensor]

# Batches are prepared this many input values at a time: few calls, and bounded memory.
_BULK_VALUES = 2**20


@dataclass(frozen=True)
class Batch:
    """Inputs and labels. Stacked clients add a leading axis, and a mask if sizes differ."""

    inputs: Tensor
    labels: Tensor
    mask: Tensor | None = None


@dataclass(frozen=True)
class Examples:
    """The rows `indices` (default: all) of a dataset that many clients may share.

    In training a batch passes `augment`, then `prepare`; in evaluation only `prepare`.
    Batches are made on the device of `labels`, so large `inputs` may stay on the host.
    """

    inputs: Tensor
    labels: Tensor
    indices: NDArray[np.int64] | None = None
    prepare: Callable[[Tensor], Tensor] | None = None
    augment: Augmentation | None = None

    def __len__(self) -> int:
        return len(self.labels if self.indices is None else self.indices)

    @property
    def own_labels(self) -> Tensor:
        return self.labels if self.indices is None else self.labels[torch.tensor(self.indices)]

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        """Every example once, not augmented."""
        for start in range(0, len(self), batch_size):
            yield self._take(np.arange(start, min(start + batch_size, len(self))), None)

    def shuffled(self, settings: LocalTraining, rng: np.random.Generator) -> Iterator[Batch]:
        """The batches of one round of local training. The short last batch of an epoch is kept."""
        return islice(self._epochs(settings, rng), settings.max_steps)

    def _epochs(self, settings: LocalTraining, rng: np.random.Generator) -> Iterator[Batch]:
        size = settings.batch_size
        bulk = size * max(_BULK_VALUES // (size * self.inputs.shape[1:].numel()), 1)
        order_rng, augment_rng = rng.spawn(2)
        for _ in range(settings.epochs):
            order = order_rng.permutation(len(self))
            for start in range(0, len(order), bulk):
                taken = self._take(order[start : start + bulk], augment_rng)
                yield from map(Batch, taken.inputs.split(size), taken.labels.split(size))

    def _take(self, positions: NDArray[np.int64], rng: np.random.Generator | None) -> Batch:
        device = self.labels.device
        rows = torch.from_numpy(positions if self.indices is None else self.indices[positions])
        inputs = _gather(self.inputs, rows.to(self.inputs.device, non_blocking=True)).to(device)
        if self.augment is not None and rng is not None:
            inputs = self.augment(inputs, rng)
        if self.prepare is not None:
            inputs = self.prepare(inputs)
        return Batch(inputs, self.labels.index_select(0, rows.to(device, non_blocking=True)))


def _gather(inputs: Tensor, rows: Tensor) -> Tensor:
    if inputs.ndim == 4 and inputs.is_contiguous(memory_format=torch.channels_last):
        # In memory order each row is one block copy.
        return inputs.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)
    return inputs.index_select(0, rows)
