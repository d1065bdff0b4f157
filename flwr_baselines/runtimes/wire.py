"""Messages as Ray moves them best: NumPy arrays, which it shares without copying."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clients.protocol import Instruction, Update
from flwr_baselines.assembly.clients import ClientRecipe, read_only_allowed
from flwr_baselines.datasets.cache import open_entry


def pack(message: Any) -> Any:
    return _convert(message, Tensor, lambda tensor: tensor.cpu().numpy())


def unpack(message: Any, device: torch.device | None = None) -> Any:
    with read_only_allowed():
        return _convert(message, np.ndarray, lambda array: torch.from_numpy(array).to(device))


def detach_data(recipe: ClientRecipe, same_machine: bool) -> tuple[ClientRecipe, Any]:
    """The recipe without its arrays; and those, unless a worker can map them from the cache."""
    dataset = recipe.dataset
    arrays = None if same_machine and dataset.home else dict(dataset.arrays)
    return replace(recipe, dataset=replace(dataset, arrays={})), arrays


def attach_data(recipe: ClientRecipe, arrays: Any) -> ClientRecipe:
    dataset = recipe.dataset
    if arrays is None:
        assert dataset.home is not None
        mapped = open_entry(dataset.home)
        if mapped.sha256 != dataset.sha256:
            raise OSError(f"the data in {dataset.home} has changed since the run began")
        arrays = mapped.arrays
    return replace(recipe, dataset=replace(dataset, arrays=arrays))


def _convert(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: _convert(item, kind, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_convert(item, kind, change) for item in value)
    if isinstance(value, Instruction | Update):
        tensors, extras = _convert((value.tensors, value.extras), kind, change)
        return replace(value, tensors=tensors, extras=extras)
    return value
