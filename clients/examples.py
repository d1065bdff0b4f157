"""A client's examples, and the batches cut from them."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from clients.augment import Crop, CropFlip, Normalise
from clients.batch import Batch, Inputs, for_each, tensors_in
from clients.settings import LocalTraining
from clients.tasks.base import Task
from clients.tasks.classification import Classification
from clients.vector import send

E = TypeVar("E")
Augmentation = Callable[[Tensor, np.random.Generator], Tensor]

# Batches are prepared this many input values at a time: few calls, and bounded memory.
_BULK_VALUES = 2**20
# Fetching a dataset's labels from a GPU for each client would be a wait each time.
_FETCHED_LABELS = WeakTensorKeyDictionary()


@dataclass(frozen=True)
class Examples:
    """The rows `indices` (default: all) of a dataset that many clients may share.

    In training a batch passes `augment`, then `prepare`; in evaluation only `prepare`.
    Batches are made on the device of `labels`, so large `inputs` may stay on the host.
    """

    inputs: Inputs
    labels: Tensor
    indices: NDArray[np.int64] | None = None
    prepare: Callable[[Inputs], Inputs] | None = None
    augment: Augmentation | None = None
    task: Task = field(default_factory=Classification)
    lengths: NDArray[np.int64] | None = None
    """Of each row of padded sequences. A batch is then cut to its longest."""

    def __len__(self) -> int:
        return len(self.labels if self.indices is None else self.indices)

    @property
    def own_labels(self) -> Tensor:
        return self.labels if self.indices is None else self.labels[torch.tensor(self.indices)]

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        """Every example once, not augmented."""
        rows = own_rows(self)
        for start in range(0, len(self), batch_size):
            yield self.batch_of_rows(rows[start : start + batch_size], None)

    def shuffled(self, settings: LocalTraining, rng: np.random.Generator) -> Iterator[Batch]:
        """The batches of one round of local training. The short last batch of an epoch is kept."""
        return islice(self._epochs(settings, rng), settings.max_steps)

    def _epochs(self, settings: LocalTraining, rng: np.random.Generator) -> Iterator[Batch]:
        size, (order_rng, augment_rng) = settings.batch_size, rng.spawn(2)
        bulk = bulk_size(self, size)
        for rows in shuffled_bulks(own_rows(self), bulk, settings.epochs, order_rng):
            if not is_uniform(self):
                starts = range(0, len(rows), size)
                yield from (
                    self.batch_of_rows(rows[start : start + size], augment_rng) for start in starts
                )
                continue
            taken = self.batch_of_rows(rows, augment_rng)
            yield from map(Batch, map(_aligned, taken.inputs.split(size)), taken.labels.split(size))

    def batch_of_rows(self, indices: NDArray[np.int64], rng: np.random.Generator | None) -> Batch:
        """Those rows of the whole dataset. They are augmented if there is a generator."""
        device = self.labels.device
        rows = send(on_host := torch.from_numpy(indices), device)
        labels = self.labels.index_select(0, rows)

        def taken(pool: Tensor) -> Tensor:
            return send(gather(pool, on_host if pool.is_cpu else rows), device)

        inputs = for_each(self.inputs, taken)
        if self.lengths is not None:
            longest = int(self.lengths[indices].max())
            inputs = for_each(inputs, lambda tensor: tensor[:, :longest])
            labels = labels[:, :longest] if self.task.target_kind.follows_text else labels
        if self.augment is not None and rng is not None:
            if has_target_maps(self):
                inputs, labels = self.augment.with_masks(inputs, labels, rng)  # type: ignore[attr-defined]
            else:
                inputs = self.augment(inputs, rng)
        if self.prepare is not None:
            inputs = self.prepare(inputs)
        return Batch(inputs, as_in_a_batch(labels))


def batches_in_order(examples: Examples, batch_size: int = 250) -> Iterator[Batch]:
    """`ServerSet.batches`, once it is given the examples."""
    return examples.in_order(batch_size)


def as_in_a_batch(labels: Tensor) -> Tensor:
    """Masks are stored as bytes, and a loss takes them as int64."""
    return labels.long() if labels.ndim > 2 and labels.dtype is torch.uint8 else labels


def with_labels_on(device: torch.device | None, examples: E) -> E:
    """Examples on the host, changed so that their batches come on that GPU."""
    if device is None or device.type == "cpu":
        return examples
    if not isinstance(examples, Examples) or not examples.labels.is_cpu:
        return examples
    moved = copy.copy(examples)  # A subclass may have a constructor of its own.
    object.__setattr__(moved, "labels", examples.labels.to(device))
    return moved


def is_uniform(examples: Examples) -> bool:
    """Whether the inputs of every batch are one tensor, with rows of one shape."""
    return isinstance(examples.inputs, Tensor) and examples.lengths is None


def has_target_maps(examples: Examples) -> bool:
    """Whether each target has a value for each pixel of its image, and so must move with it."""
    images, labels = examples.inputs, examples.labels
    if labels.ndim < 3 or not isinstance(images, Tensor):
        return False
    return images.ndim == 4 and labels.shape[-2:] == images.shape[-2:]


def has_known_pipeline(examples: Examples) -> bool:
    """Whether its batches can be drawn ahead, and then made in other ways with the same result.

    A user's augmentation or preparation is code that must run for each batch.
    """
    return (
        type(examples) is Examples
        and is_uniform(examples)
        and examples.labels.ndim <= 2
        and type(examples.prepare) is Normalise
        and (examples.augment is None or type(examples.augment) in (Crop, CropFlip))
    )


def predict_by_batch(
    examples: Examples, batch_size: int, predict: Callable[[Batch], Tensor]
) -> Tensor:
    """Every example's outputs, as its task condenses them."""
    task, lengths = examples.task, examples.lengths
    if lengths is None or (task.target_kind.follows_text and task.targets != "response"):
        batches = examples.in_order(batch_size)
        return torch.cat([task.condense_outputs(predict(batch), batch.labels) for batch in batches])
    # Most of a batch of texts would be padding, so each goes in pieces of like length.
    rows, pieces = own_rows(examples), []
    for own in np.split(rows, range(batch_size, len(rows), batch_size)):
        order = np.argsort(lengths[own], kind="stable")
        alike = replace(examples, indices=own[order]).in_order(task.texts_per_pass)
        outputs = torch.cat(
            [task.condense_outputs(predict(batch), batch.labels) for batch in alike]
        )
        pieces.append(outputs[torch.from_numpy(np.argsort(order))])
    return torch.cat(pieces)


def bulk_size(examples: Examples, batch_size: int) -> int:
    values = sum(tensor.shape[1:].numel() for tensor in tensors_in(examples.inputs))
    return batch_size * max(_BULK_VALUES // (batch_size * values), 1)


def shuffled_bulks(
    rows: NDArray[np.int64], bulk: int, epochs: int, rng: np.random.Generator
) -> Iterator[NDArray[np.int64]]:
    """A client's rows of the dataset in the order of a round's steps, `bulk` at a time."""
    for _ in range(epochs):
        shuffled = rows[rng.permutation(len(rows))]
        for start in range(0, len(rows), bulk):
            yield shuffled[start : start + bulk]


def own_rows(examples: Examples) -> NDArray[np.int64]:
    rows: NDArray[np.int64] = _rows(examples, np.arange(len(examples)))
    return rows


def class_counts(examples: Examples) -> Tensor:
    """On the host, and up to the highest class among them."""
    return torch.from_numpy(np.bincount(_labels_on_host(examples)[_rows(examples, slice(None))]))


def counts_of_all_classes(examples: Examples) -> Tensor:
    """Beside the labels, and of one length for all who share the dataset."""
    counts = class_counts(examples)
    padded = functional.pad(counts, (0, class_count(examples) - len(counts)))
    return send(padded, examples.labels.device)


def class_count(examples: Examples) -> int:
    """Of the whole dataset, whichever rows these are."""
    return int(_labels_on_host(examples).max()) + 1


def _labels_on_host(examples: Examples) -> NDArray[np.int64]:
    labels = examples.labels
    if not labels.is_cpu and labels not in _FETCHED_LABELS:
        _FETCHED_LABELS[labels] = labels.cpu()
    on_host: NDArray[np.int64] = _FETCHED_LABELS.get(labels, labels).numpy()
    return on_host


def _rows(examples: Examples, positions: Any) -> Any:
    return positions if examples.indices is None else examples.indices[positions]


def _aligned(inputs: Tensor) -> Tensor:
    """A GPU's libraries choose kernels by alignment, and a batch cut alone always has it."""
    return inputs.clone() if inputs.is_cuda and inputs.data_ptr() % 256 else inputs


def gather(inputs: Tensor, rows: Tensor) -> Tensor:
    if inputs.ndim == 4 and inputs.is_contiguous(memory_format=torch.channels_last):
        # In memory order each row is one block copy.
        return inputs.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)
    return inputs.index_select(0, rows)
