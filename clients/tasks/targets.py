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
    """Return the outputs in at least float32, and restore the axis of a squeezed single output."""
    wide = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    return wide.unsqueeze(-1) if wide.ndim == 1 else wide


class TargetKind:
    """What follows from a kind of target. This base class is for numbers, in a row or an array."""

    has_classes = False
    """Whether each example has exactly one class."""
    names_classes = False
    """Whether the data's `classes` are things that examples have, and not columns of numbers."""
    follows_text = False
    """Whether there is a target for each token of the input, so that both are padded alike."""
    scored_by_softmax = False
    """Whether a row of outputs has a logit for each class. It may then have extra logits too."""

    def output_shape(self, target_shape: Shape, outputs: int) -> Shape | None:
        return (outputs,) if len(target_shape) <= 1 else None

    def groups(self, labels: NDArray[Any], names: Sequence[str]) -> Groups | None:
        """Group the examples into tenths, by a row's first number or by an array's mean."""
        if labels.ndim > 2:
            return _tenths(labels.mean(axis=tuple(range(1, labels.ndim))), "mean")
        return _tenths(labels[:, 0], names[0])

    def outputs_for_filter(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return the part of a batch's outputs that goes into `ServerSet.logits`."""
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
        """Group the examples by the rarest of their labels."""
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
        """Group the images into tenths, by how much of each is not background."""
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
