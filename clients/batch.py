"""A batch, whose inputs are a tensor or a dictionary of tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Inputs = Any
"""A model's inputs, which are a tensor or a dictionary of tensors."""


@dataclass(frozen=True)
class Batch:
    """A mini-batch of B examples, with their inputs and labels.

    When K clients train together in a stack, every tensor has a further leading axis of size K.
    """

    inputs: Inputs
    """The model's input, as a tensor of shape (B, ...) or a dictionary of such tensors.

    Images have the shape (B, channels, height, width).
    """
    labels: Tensor
    """The targets. In classification, class indices of shape (B,). See `Task.targets`."""
    mask: Tensor | None = None
    """Booleans of shape (K, B) that are true for real examples and false for padding.

    It is None unless clients train in a stack and their batches differ in size.
    """


def for_each(inputs: Inputs, change: Callable[..., Any], *arguments: Any) -> Inputs:
    if isinstance(inputs, Mapping):
        return {name: change(tensor, *arguments) for name, tensor in inputs.items()}
    return change(inputs, *arguments)


def tensors_in(inputs: Inputs) -> list[Tensor]:
    return list(inputs.values()) if isinstance(inputs, Mapping) else [inputs]


def rows_of(inputs: Inputs, rows: slice | int) -> Inputs:
    return for_each(inputs, lambda tensor: tensor[rows])


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean over each client's real examples."""
    if mask is None:
        return values.mean(-1)
    return torch.where(mask, values, 0).sum(-1) / mask.sum(-1).clamp(min=1)
