"""Converts nested state to JSON plus a flat dictionary of tensors, so no pickle is needed."""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clients.protocol import Tensors
from clients.vector import Unchanging, Vector, as_vector, bytes_of
from strategies.model_file import ModelFile

_LEAVES = {"tensor": Tensor, "array": np.ndarray, "scalar": np.generic}


def copy_tree(value: Any) -> Any:
    """A copy that later rounds cannot change. It refuses what a checkpoint could not hold."""
    if isinstance(value, Unchanging | ModelFile):
        return value
    if isinstance(value, Tensor):
        return value.detach().clone(memory_format=torch.contiguous_format)
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, Vector) and as_vector(value) is not None:
        return Vector.copy_of(value)
    if isinstance(value, dict):
        return {copy_tree(key): copy_tree(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(copy_tree, value))
    if isinstance(value, None | int | float | str | np.generic):
        return value
    raise TypeError(
        f"a checkpoint cannot hold a {type(value).__name__}: a state_dict may have tensors, "
        "arrays, numbers and text, in dictionaries and lists"
    )


def flatten_tree(value: Any, tensors: Tensors, files: list[ModelFile] | None = None) -> Any:
    """The JSON form of a tree.

    Its tensors and arrays move into `tensors`, each only once, and its `ModelFile`s into `files`.
    """
    names: dict[Hashable, str] = {}

    def flat(value: Any) -> Any:
        if isinstance(value, ModelFile) and files is not None:
            files.append(value)
            return {"file": len(files) - 1}
        if isinstance(value, Tensor) and value.is_complex():  # safetensors has no complex128.
            return {"complex": flat(torch.view_as_real(value))}
        if kind := next((name for name, each in _LEAVES.items() if isinstance(value, each)), None):
            name = str(len(tensors))
            if isinstance(value, Tensor):
                place = value.data_ptr(), value.device, value.dtype, value.shape, value.stride()
                name = names.setdefault(place, name)
            tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.asarray(value))
            tensors[name] = tensor.cpu().contiguous()
            return {kind: name}
        if isinstance(value, dict):
            return {"dict": [flat(list(pair)) for pair in value.items()]}
        if isinstance(value, list | tuple):
            items = list(map(flat, value))
            return items if isinstance(value, list) else {"tuple": items}
        return value

    return flat(value)


def rebuild_tree(
    value: Any, tensors: Tensors, device: torch.device, files: Sequence[ModelFile] = ()
) -> Any:
    match value:
        case list():
            return [rebuild_tree(item, tensors, device, files) for item in value]
        case {"dict": pairs}:
            return dict(rebuild_tree(pairs, tensors, device, files))
        case {"tuple": items}:
            return tuple(rebuild_tree(items, tensors, device, files))
        case {"complex": pairs}:
            return torch.view_as_complex(rebuild_tree(pairs, tensors, device, files))
        case {"file": number}:
            return files[number]
        case {"tensor": name}:
            return tensors[name].to(device, copy=True)
        case {"array": name}:
            return tensors[name].numpy().copy()
        case {"scalar": name}:
            return tensors[name].numpy()[()]
    return value


def weights_sha256(weights: Tensors) -> str:
    """Hashes the contiguous bytes of each tensor, in `state_dict` order."""
    digest = hashlib.sha256()
    for tensor in weights.values():
        digest.update(bytes_of(tensor))
    return digest.hexdigest()
