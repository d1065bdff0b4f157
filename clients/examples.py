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

# Several batches (a "bulk") are prepared at once, up to about this many input values. That takes
# few calls and bounded memory.
_BULK_VALUES = 2**20
# Host copies of labels that are on a GPU. Fetching them for each client would wait for the GPU.
_FETCHED_LABELS = WeakTensorKeyDictionary()


@dataclass(frozen=True)
class Examples:
    """A set of examples, given as rows of a dataset that many clients may share.

    `len(examples)` is the number of selected rows. In training, a batch goes through `augment` and
    then `prepare`. In evaluation, it goes only through `prepare`. Batches are made on the device of
    `labels`, so large `inputs` may stay on the host.
    """

    inputs: Inputs
    """The inputs of the whole dataset, as a tensor of shape (N, ...) or a dictionary of them."""
    labels: Tensor
    """The targets of the whole dataset, of shape (N, ...). See also `own_labels`."""
    indices: NDArray[np.int64] | None = None
    """The rows of the dataset that belong to this set, or None for all N rows."""
    prepare: Callable[[Inputs], Inputs] | None = None
    """A function that turns a batch of stored inputs into the model's, such as `Normalise`."""
    augment: Augmentation | None = None
    """A function `augment(inputs, rng)` that changes training inputs at random, such as `Crop`."""
    task: Task = field(default_factory=Classification)
    """The task, which defines the loss and the scores. The default is classification."""
    lengths: NDArray[np.int64] | None = None
    """The true length of each of the N rows, if the inputs are padded sequences.

    Each batch is then cut to the length of its longest sequence.
    """

    def __len__(self) -> int:
        return len(self.labels if self.indices is None else self.indices)

    @property
    def own_labels(self) -> Tensor:
        """The labels of the selected rows only, in the order of `indices`."""
        return self.labels if self.indices is None else self.labels[torch.tensor(self.indices)]

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        """Iterate over every example once, in order and without augmentation.

        Args:
            batch_size: The number of examples in a batch. The last batch may be smaller.

        Yields:
            The batches.
        """
        rows = own_rows(self)
        for start in range(0, len(self), batch_size):
            yield self.batch_of_rows(rows[start : start + batch_size], None)

    def shuffled(self, settings: LocalTraining, rng: np.random.Generator) -> Iterator[Batch]:
        """Iterate over the shuffled and augmented mini-batches of one round of local training.

        Args:
            settings: Gives `batch_size`, `epochs` and `max_steps`.
            rng: The source of the order and of the augmentation.

        Returns:
            An iterator of batches. The last batch of an epoch is kept even if it is smaller.
        """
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
        """Make a batch of these rows of the whole dataset. It is augmented if `rng` is given."""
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
    """Iterate over the examples. Bound to the server's examples, this is `ServerSet.batches`."""
    return examples.in_order(batch_size)


def as_in_a_batch(labels: Tensor) -> Tensor:
    """Convert masks, which are stored as bytes, to the int64 that a loss needs."""
    return labels.long() if labels.ndim > 2 and labels.dtype is torch.uint8 else labels


def with_labels_on(device: torch.device | None, examples: E) -> E:
    """Return the examples with their labels on that GPU, so that batches are made there."""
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
    """Whether the random draws can be made ahead, so that an engine can build the same batches.

    That is not so with a user's augmentation or preparation, whose code must run for each batch.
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
    """Run `predict` on every example, and return the outputs as the task condenses them."""
    task, lengths = examples.task, examples.lengths
    if lengths is None or (task.target_kind.follows_text and task.targets != "response"):
        batches = examples.in_order(batch_size)
        return torch.cat([task.condense_outputs(predict(batch), batch.labels) for batch in batches])
    # Most of a batch of texts would be padding, so it is split into pieces of similar length.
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
    """Count the examples of each class, up to the highest class present, on the host."""
    return torch.from_numpy(np.bincount(_labels_on_host(examples)[_rows(examples, slice(None))]))


def counts_of_all_classes(examples: Examples) -> Tensor:
    """Count the examples of each of the dataset's classes, on the device of the labels."""
    counts = class_counts(examples)
    padded = functional.pad(counts, (0, class_count(examples) - len(counts)))
    return send(padded, examples.labels.device)


def class_count(examples: Examples) -> int:
    """Return the number of classes in the whole dataset, not only in the selected rows."""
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
    """Copy a batch whose address is not aligned as a freshly allocated batch's would be.

    A GPU's libraries choose their kernels by alignment.
    """
    return inputs.clone() if inputs.is_cuda and inputs.data_ptr() % 256 else inputs


def gather(inputs: Tensor, rows: Tensor) -> Tensor:
    if inputs.ndim == 4 and inputs.is_contiguous(memory_format=torch.channels_last):
        # In memory order each row is one block copy.
        return inputs.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)
    return inputs.index_select(0, rows)
