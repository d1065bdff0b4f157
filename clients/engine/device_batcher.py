"""Building batches on the device, so that the host only sends one plan for many batches.

The plan holds the random draws of `Examples.shuffled`, and the batches are the same to the bit.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from clients.augment import Crop, cut_as_drawn, draw_cuts
from clients.examples import Batch, Examples, bulk_size, gather, has_known_pipeline, shuffled_bulks
from clients.settings import LocalTraining


def can_batch_on_device(data: Examples) -> bool:
    """Whether a CUDA graph can build these batches. It cannot fetch examples from the host."""
    return has_known_pipeline(data) and data.inputs.device == data.labels.device


class DeviceBatcher:
    """Builds batches for all clients whose examples are rows of the same dataset as `pool`."""

    def __init__(self, pool: Examples, settings: LocalTraining) -> None:
        self._pool, self._settings = pool, settings
        self._bulk = bulk_size(pool, settings.batch_size)
        # The plan's first line holds the index of the next line to use. Each other line is one
        # example: its row in the dataset, its crop's top and left, and whether it is mirrored.
        self._plan = pool.labels.new_zeros((1 + self._bulk, 4), dtype=torch.int64)

    def sizes(
        self,
        rows: NDArray[np.int64],
        order_rng: np.random.Generator,
        augment_rng: np.random.Generator,
    ) -> Iterator[int]:
        """Yield the size of each batch of a round. Call `cut` before asking for the next size."""
        return islice(self._planned(rows, order_rng, augment_rng), self._settings.max_steps)

    def cut(self, size: int) -> Batch:
        pool, cursor = self._pool, self._plan[0, 0]
        lines = self._plan.index_select(0, cursor + torch.arange(size, device=cursor.device))
        cursor.add_(size)
        images = gather(pool.inputs, rows := lines[:, 0])
        if isinstance(pool.augment, Crop):
            images = cut_as_drawn(images, lines[:, 1:], pool.augment)
        assert pool.prepare is not None
        return Batch(pool.prepare(images), pool.labels.index_select(0, rows))

    def _planned(
        self,
        own: NDArray[np.int64],
        order_rng: np.random.Generator,
        augment_rng: np.random.Generator,
    ) -> Iterator[int]:
        size, augment = self._settings.batch_size, self._pool.augment
        for rows in shuffled_bulks(own, self._bulk, self._settings.epochs, order_rng):
            plan = np.ones((1 + len(rows), 4), np.int64)
            plan[1:, 0] = rows
            if isinstance(augment, Crop):
                plan[1:, 1:] = draw_cuts(augment, len(rows), augment_rng)
            staged = torch.from_numpy(plan)
            staged = staged.pin_memory() if self._plan.is_cuda else staged
            self._plan[: len(plan)].copy_(staged, non_blocking=True)
            yield from (min(size, len(rows) - start) for start in range(0, len(rows), size))
