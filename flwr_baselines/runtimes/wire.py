"""Packs messages for Ray: a model becomes one NumPy array, which Ray shares without copying."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clients.packing import Packing
from clients.protocol import Instruction, Update
from clients.update_stack import UpdateStack
from clients.vector import Frozen, Tensors, Vector, as_vector, changing, frozen_in, send
from flwr_baselines.assembly.building.clients import ClientSpec
from flwr_baselines.assembly.building.examples import read_only_allowed
from flwr_baselines.datasets.common.cache import open_entry

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class _Buffers:
    """A `Vector` as bytes, since NumPy lacks some of torch's dtypes."""

    names: list[str]
    parts: list[tuple[Packing, torch.dtype, NDArray[np.uint8]]]
    lacks_frozen: bool
    """Whether frozen tensors were left out. They are sent separately, once."""


@dataclass(frozen=True)
class _Bfloat16:
    bits: NDArray[np.int16]


def frozen_of(shared: Instruction | Tensors) -> Frozen | None:
    return frozen_in(shared.tensors if isinstance(shared, Instruction) else shared)


def pack(message: Any) -> Any:
    """Replaces the tensors in a message with NumPy arrays.

    Each model on a GPU is copied as one pinned buffer, and the CPU waits once for all the copies.
    """
    gpus = set()

    def fetched(tensor: Tensor) -> Tensor:
        gpus.update([tensor.device] * tensor.is_cuda)
        return tensor.to(_HOST, non_blocking=True)

    def change(value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype is torch.bfloat16:
            return _Bfloat16(fetched(value).view(torch.int16).numpy())
        if isinstance(value, Tensor):
            return fetched(value).numpy()
        if isinstance(value, dict) and (as_vector(value) or _all_on_a_gpu(value)):
            parts = Vector.of(changing(value)).parts
            raw = [(p, flat.dtype, fetched(flat).view(torch.uint8).numpy()) for p, flat in parts]
            return _Buffers(list(value), raw, bool(frozen_in(value)))
        return None

    packed = _convert(message, change)
    for gpu in gpus:
        torch.cuda.current_stream(gpu).synchronize()
    return packed


def unpack(message: Any, device: torch.device = _HOST, frozen: Frozen | None = None) -> Any:
    def change(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return send(torch.from_numpy(value), device)
        if isinstance(value, _Bfloat16):
            return change(value.bits).view(torch.bfloat16)
        if isinstance(value, _Buffers):
            parts = [(p, change(raw).view(dtype)) for p, dtype, raw in value.parts]
            return Vector.over(value.names, parts, frozen if value.lacks_frozen else None)
        return None

    with read_only_allowed():
        return _convert(message, change)


def detach_data(spec: ClientSpec, same_machine: bool) -> tuple[ClientSpec, Any]:
    """Returns the spec without its data, and the dataset's arrays separately.

    The arrays are None if a worker can memory-map them from the cache.
    """
    dataset = spec.dataset
    arrays = None if same_machine and dataset.home else dict(dataset.arrays)
    return replace(spec, dataset=replace(dataset, arrays={}, columns={}, profile=None)), arrays


def attach_data(spec: ClientSpec, arrays: Any) -> ClientSpec:
    dataset = spec.dataset
    if arrays is None:
        assert dataset.home is not None
        mapped = open_entry(dataset.home)
        if mapped.sha256 != dataset.sha256:
            raise OSError(f"the data in {dataset.home} has changed since the run began")
        arrays = mapped.arrays
    return replace(spec, dataset=replace(dataset, arrays=arrays))


def _all_on_a_gpu(values: dict[Any, Any]) -> bool:
    return bool(values) and all(isinstance(v, Tensor) and v.is_cuda for v in values.values())


def _convert(value: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` throughout a nested message. It returns None for values to leave alone."""
    if (changed := change(value)) is not None:
        return changed
    if isinstance(value, dict):
        return {key: _convert(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_convert(item, change) for item in value)
    if isinstance(value, UpdateStack):
        return replace(value, tensors=_convert(value.tensors, change))
    if isinstance(value, Instruction | Update):
        tensors, extras = _convert((value.tensors, value.extras), change)
        return replace(value, tensors=tensors, extras=extras)
    return value
