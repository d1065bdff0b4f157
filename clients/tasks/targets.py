"""The kinds of target that data can give a task, and what follows from each by default.

A task names its kind in `Task.targets`. It may override what the kind says of a model's output
and of the groups that a partition skews by.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Targets = Literal["class", "labels", "number", "standardised", "token", "response", "mask"]
Shape = tuple[int, ...]
Groups = tuple[NDArray[np.int64], list[str]]
"""The group of each example, counted from 0, and the name of each group."""

_BANDS = 10


def widened(outputs: Tensor) -> Tensor:
    """In float32 at least. A model with one output may have squeezed its axis away."""
    wide = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    return wide.unsqueeze(-1) if wide.ndim == 1 else wide


class TargetKind:
    """A row of numbers for each example, or an array of any shape."""

    has_classes = False
    """Whether each example has exactly one class."""
    names_classes = False
    """Whether the data's `classes` are things that examples have, and not columns of numbers."""
    follows_text = False
    """Whether there is a target for each token of the input, so that both are padded alike."""
    scored_by_softmax = False
    """Whether a row of outputs has a logit for each class. There may then be spare ones."""

    def output_shape(self, target_shape: Shape, outputs: int) -> Shape | None:
        return (outputs,) if len(target_shape) <= 1 else None

    def groups(self, labels: NDArray[Any], names: Sequence[str]) -> Groups | None:
        """By the first number of a row, or by the mean of an array."""
        if labels.ndim > 2:
            return _tenths(labels.mean(axis=tuple(range(1, labels.ndim))), "mean")
        return _tenths(labels[:, 0], names[0])

    def outputs_for_filter(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """What `ServerSet.logits` has of a batch's outputs."""
        return widened(outputs)

    def labels_for_filter(self, labels: Tensor) -> Tensor:
        return labels


class _Class(TargetKind):
    """The index of one class."""

    has_classes = names_classes = scored_by_softmax = True

    def groups(self, labels: NDArray[Any], names: Sequence[str]) -> Groups:
        return labels, list(names)

    def outputs_for_filter(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return outputs


class _Labels(TargetKind):
    """A row of 0 and 1."""

    names_classes = True

    def groups(self, labels: NDArray[Any], names: Sequence[str]) -> Groups:
        """By the rarest of an example's labels."""
        by_rarity = np.argsort(labels.sum(axis=0), kind="stable")
        rarest = by_rarity[labels[:, by_rarity].argmax(axis=1)]
        return np.where(labels.any(axis=1), rarest, labels.shape[1]), [*names, "(none)"]


class _Tokens(TargetKind):
    """The next token after each input token. A negative one does not count."""

    follows_text = scored_by_softmax = True

    def output_shape(self, target_shape: Shape, outputs: int) -> Shape:
        return (*target_shape, outputs)

    def groups(self, labels: NDArray[Any], names: Sequence[str]) -> None:
        return None

    def outputs_for_filter(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """To a filter, every real token is an example of its class."""
        return outputs[labels >= 0]

    def labels_for_filter(self, labels: Tensor) -> Tensor:
        return labels[labels >= 0]


class _Mask(TargetKind):
    """The index of a class for each pixel, H×W. Class 0 is the background."""

    names_classes = True

    def output_shape(self, target_shape: Shape, outputs: int) -> Shape:
        return (outputs, *target_shape)

    def groups(self, labels: NDArray[Any], names: Sequence[str]) -> Groups:
        """By how much of the image is not background."""
        return _tenths(np.array([np.count_nonzero(mask) for mask in labels]), "foreground")


KINDS: dict[str, TargetKind] = {
    "class": _Class(),
    "labels": _Labels(),
    "number": TargetKind(),
    "standardised": TargetKind(),
    "token": _Tokens(),
    "response": _Tokens(),
    "mask": _Mask(),
}


def _tenths(values: NDArray[Any], name: str) -> Groups:
    edges = np.quantile(values, np.arange(1, _BANDS) / _BANDS) if len(values) else values
    names = [f"{name}, tenth {band + 1}" for band in range(_BANDS)]
    return np.searchsorted(edges, values).astype(np.int64), names
