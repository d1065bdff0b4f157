"""A stack's mini-batches, which are the same as each client would draw when training alone.

The clients are sorted with the most examples first, so a client that has taken all its steps drops
off the end. A short batch is padded with copies of its last example, which keeps the loss finite
under WSM too. A mask marks the padding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest

import numpy as np
import torch
from numpy.typing import NDArray

from clients.augment import Crop, crop_as_drawn, draw_cuts
from clients.batch import Batch
from clients.examples import Examples, bulk_size, has_known_pipeline, own_rows, shuffled_bulks
from clients.protocol import generator
from clients.settings import LocalTraining
from clients.vector import send

Step = tuple[Batch, NDArray[np.int64]]
"""The batches of the clients that take this step, and how many real examples each one has."""

# Cutting a stack in two adds steps, so it must save at least this many rows of padding.
_PADDING_WORTH_A_CUT = 256


@dataclass(frozen=True)
class Shares:
    """The training examples of several clients, as rows of one dataset."""

    pool: Examples
    rows: list[NDArray[np.int64]]

    @classmethod
    def of(cls, each: Sequence[Examples]) -> "Shares | None":
        """Join the clients' examples, or return None if their batches cannot be made together.

        They must share one dataset, with a known preparation and augmentation.
        """
        pipelines = {tuple(map(id, (e.inputs, e.labels, e.prepare, e.augment))) for e in each}
        if len(pipelines) > 1 or not all(map(has_known_pipeline, each)):
            return None
        return cls(each[0], list(map(own_rows, each)))


def like_sized(sizes: Sequence[int], batch_size: int) -> list[slice]:
    """Split the clients, sorted largest first, into runs that take their steps together.

    A run ends where the batches become less than half as large as its first client's. So about half
    of a run's rows at most are padding, however unequal the clients are.
    """
    widths, starts = np.minimum(sizes, batch_size), [0]
    while True:
        widest = widths[starts[-1]]
        narrow = widths[2 * widths < widest]
        if not len(narrow) or len(narrow) * (widest - narrow[0]) < _PADDING_WORTH_A_CUT:
            return [slice(*ends) for ends in pairwise([*starts, len(widths)])]
        starts.append(len(widths) - len(narrow))


def gathered_steps(
    shares: Shares, client_ids: Sequence[int], settings: LocalTraining, seed: int, server_round: int
) -> Iterator[Step]:
    """Yield a stack's steps, taking all of a step's batches from the dataset in one operation."""
    pool, size = shares.pool, settings.batch_size
    examples = np.array([len(rows) for rows in shares.rows])
    per_epoch = -(-examples // size)
    steps = per_epoch * settings.epochs
    if settings.max_steps is not None:
        steps = np.minimum(steps, settings.max_steps)
    epochs = -(-steps // per_epoch)
    firsts = np.cumsum(epochs * examples) - epochs * examples
    rows, cuts = _draw(shares, client_ids, epochs.tolist(), size, seed, server_round)
    as_stored = replace(pool, prepare=None)
    assert pool.prepare is not None

    for step in range(steps[0]):
        active = slice(np.count_nonzero(steps > step))
        epoch, number = np.divmod(step, per_epoch[active])
        sizes = np.minimum(examples[active] - number * size, size)
        starts = firsts[active] + epoch * examples[active] + number * size
        places = starts[:, None] + np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
        taken = as_stored.batch_of_rows(rows[places.ravel()], None)
        inputs = taken.inputs
        if isinstance(pool.augment, Crop):
            inputs = crop_as_drawn(inputs, cuts[places.ravel()], pool.augment)
        inputs, labels = (
            t.unflatten(0, places.shape) for t in (pool.prepare(inputs), taken.labels)
        )
        yield Batch(inputs, labels, _mask(sizes, labels.device)), sizes


def _draw(
    shares: Shares,
    client_ids: Sequence[int],
    epochs: Sequence[int],
    batch_size: int,
    seed: int,
    server_round: int,
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The draws of `Examples.shuffled`, client after client: the rows, and the crops."""
    augment, bulk = shares.pool.augment, bulk_size(shares.pool, batch_size)
    rows, cuts = [], [np.empty((0, 3), np.int64)]
    for client_id, own, count in zip(client_ids, shares.rows, epochs, strict=True):
        order_rng = generator(seed, "batches", server_round, client_id, child=0)
        bulks = list(shuffled_bulks(own, bulk, count, order_rng))
        rows += bulks
        if isinstance(augment, Crop):
            augment_rng = generator(seed, "batches", server_round, client_id, child=1)
            cuts += [draw_cuts(augment, len(each), augment_rng) for each in bulks]
    return np.concatenate(rows), np.concatenate(cuts)


def joined_steps(streams: Sequence[Iterator[Batch]]) -> Iterator[Step]:
    """Join batches that each client makes itself, as it must with a user's augmentation."""
    for drawn in zip_longest(*streams):
        batches = [batch for batch in drawn if batch is not None]
        sizes = np.array([len(batch.labels) for batch in batches])
        device = batches[0].labels.device
        if (mask := _mask(sizes, device)) is not None:
            places = torch.arange(mask.shape[1], device=device)
            rows = [places.clamp(max=size - 1) for size in sizes.tolist()]
            batches = [Batch(b.inputs[r], b.labels[r]) for b, r in zip(batches, rows, strict=True)]
        inputs = [batch.inputs for batch in batches]
        if inputs[0].ndim == 4:
            # Straight into the layout of the stacked model, which then needs no copy.
            pixels = torch.stack([each.permute(0, 2, 3, 1) for each in inputs], dim=3)
            stacked = pixels.permute(3, 0, 4, 1, 2)
        else:
            stacked = torch.stack(inputs)
        yield Batch(stacked, torch.stack([batch.labels for batch in batches]), mask), sizes


def _mask(sizes: NDArray[np.int64], device: torch.device) -> torch.Tensor | None:
    if sizes.min() == sizes.max():
        return None
    return send(torch.from_numpy(np.arange(sizes.max()) < sizes[:, None]), device)
