"""Inputs that come as arrays. Each function raises `ValueError` for one of the wrong form."""

import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.common.dataset import UNREADABLE, Depth
from flwr_baselines.datasets.common.preprocessing import Preprocessing
from flwr_baselines.datasets.images.decoding import reshape_all
from flwr_baselines.datasets.images.pixel_arrays import to_pixels
from flwr_baselines.errors import InputError

_USUAL_NAMES = ("x_test", "x", "test_images", "images")


def arrays_in_file(path: Path) -> Any:
    """Read the inputs from an npy or npz file.

    The result is the file's only array, or else its test inputs, or else all its arrays by name.
    """
    try:
        found = np.load(path, allow_pickle=False)
        if isinstance(found, np.ndarray):
            return found
        with found:
            names = {name.lower(): name for name in found.files}
            chosen = [names[name] for name in _USUAL_NAMES if name in names] or found.files
            return found[chosen[0]] if len(chosen) == 1 or chosen != found.files else dict(found)
    except (*UNREADABLE, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a file of plain arrays: {error}") from None


def from_pixels(given: Any, preprocessing: Preprocessing) -> NDArray[Any]:
    array, shape = _array(given), (*preprocessing.size, preprocessing.channels)
    if array.shape == shape and preprocessing.channels > 1:
        raise ValueError("it is one image; give several, or a list of that one")
    (pixels,) = to_pixels({"it": array})
    if pixels.shape[3] not in (1, preprocessing.channels):
        raise ValueError(f"its images have {pixels.shape[3]} channels, and the model's {shape[2]}")
    if pixels.shape[1:] == shape:
        return pixels
    dtype = np.result_type(pixels, (preprocessing.depth or Depth()).dtype)
    return reshape_all(pixels, shape, dtype, None)


def columns_of_matrix(given: Any, preprocessing: Preprocessing) -> dict[str, Column]:
    """Split a matrix into columns, for a run whose columns had positions but no names."""
    assert preprocessing.encoding is not None
    names = [*preprocessing.encoding.numbers, *preprocessing.encoding.categories]
    if not all(re.fullmatch("x[0-9]+|[0-9]{6}", name) for name in names):
        raise ValueError(f"the model knows its columns by name, such as {names[0]}; give a table")
    matrix, places = _array(given), {name: int(name.removeprefix("x")) for name in names}
    width = max(places.values()) + 1
    if matrix.ndim != 2 or matrix.shape[1] != width:
        raise ValueError(f"it has the shape {matrix.shape}, and the model takes N×{width}")
    return {name: Column.of(matrix[:, place]) for name, place in places.items()}


def as_given(given: Any, preprocessing: Preprocessing) -> NDArray[Any]:
    """Check inputs against the tensors that the run's torch `Dataset` gave, and convert them.

    Sequences of tokens may have any length.
    """
    assert preprocessing.given is not None
    entries = given if isinstance(given, Mapping) and "" not in preprocessing.given else {"": given}
    arrays = {}
    for name, form in preprocessing.given.items():
        if name not in entries:
            raise ValueError(f"the model takes a dictionary with {', '.join(preprocessing.given)}")
        array = _array(entries[name])
        if not name and array.ndim == 4:  # A dataset holds images with their channels last.
            array = array.transpose(0, 2, 3, 1)
        is_sequence = np.dtype(form.dtype).kind in "iu" and array.ndim == 2 == len(form.shape) + 1
        if array.shape[1:] != form.shape and not is_sequence:
            shape = form.shape if name or len(form.shape) != 3 else (form.shape[2], *form.shape[:2])
            raise ValueError(f"the model takes {name or 'inputs'} of the shape {('N', *shape)}")
        arrays[name] = np.ascontiguousarray(array, form.dtype)
    if "" in arrays:
        return arrays[""]
    fields = [(name, own.dtype, own.shape[1:]) for name, own in arrays.items()]
    return np.array(list(zip(*arrays.values(), strict=True)), fields)


def _array(given: Any) -> NDArray[Any]:
    if isinstance(given, Mapping):
        raise ValueError(f"it holds {', '.join(given)}; name the inputs x_test, or save them alone")
    array = np.asarray(given.detach().cpu() if isinstance(given, torch.Tensor) else given)
    if array.dtype.kind not in "biuf" or not array.size or np.isinf(array).any():
        raise ValueError("it must hold finite numbers")
    return array
