"""Messages as Ray moves them best: NumPy arrays, which it shares without copying."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from clients.protocol import Instruction, Update
from flwr_baselines.assembly.clients import ClientRecipe, as_tensor
from flwr_baselines.datasets.cache import open_entry


@dataclass(frozen=True, slots=True)
class _Packed:
    array: NDArray[Any]


def pack(message: Any) -> Any:
    return _convert(message, Tensor, lambda tensor: _Packed(tensor.cpu().numpy()))


def unpack(message: Any, device: torch.device | None = None) -> Any:
    return _convert(message, _Packed, lambda packed: as_tensor(packed.array).to(device))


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
