"""Reads a user's `torch.utils.data.Dataset`, or one for each client, once into arrays."""

import logging
from collections.abc import Iterable, Mapping, Sized
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from clients.protocol import generator, seed_globals
from flwr_baselines.config.objects import one_per_client
from flwr_baselines.datasets.arrays.named import from_arrays
from flwr_baselines.datasets.common.dataset import Dataset, Format
from flwr_baselines.datasets.common.unlabelled import Unlabelled
from flwr_baselines.datasets.images.masks import mask_values
from flwr_baselines.host.resources import free_memory

_log = logging.getLogger(__name__)

_LABEL_KEYS = ("label", "labels", "target", "y", "fine_label", "class")
_READ_TWICE = 8

Example = tuple[NDArray[Any], NDArray[Any]]


def from_torch(
    train: Any,
    val: Any = None,
    test: Any = None,
    *,
    form: Format | None = None,
    unlabelled: Unlabelled = None,
) -> Dataset:
    """Converts torch datasets into our `Dataset`.

    Inputs that are bytes or PIL images are treated as pixels. Any other input reaches the model
    unchanged.
    """
    arrays: dict[str, Any] = {}
    for split, given in {"train": train, "val": val, "test": test}.items():
        if given is not None:
            parts = [_read(part, split) for part in (given if one_per_client(given) else [given])]
            for column, (name, what) in enumerate({"x": "inputs", "y": "targets"}.items()):
                values = [example[column] for part in parts for example in part]
                if len(shapes := set(map(_shape, values))) > 1:
                    some = " and ".join(sorted(shapes)[:2])
                    raise ValueError(f"the {split} {what} have shapes {some}; bring them to one")
                arrays[f"{name}_{split}"] = np.stack(values)
            if one_per_client(given):
                arrays[f"owner_{split}"] = np.repeat(range(len(parts)), [*map(len, parts)])
    first = train[0] if one_per_client(train) else train
    # A Subset wraps the dataset that has the class names.
    names = getattr(getattr(first, "dataset", first), "classes", None)
    known = [str(name) for name in names] if isinstance(names, list | tuple) else []
    as_given = arrays["x_train"].dtype != np.uint8
    return from_arrays(arrays, known, as_given=as_given, form=form, unlabelled=unlabelled)


def _read(dataset: Any, split: str) -> list[Example]:
    if isinstance(dataset, torch.utils.data.DataLoader):
        raise ValueError("this is a DataLoader; give its `dataset`")
    if not (some := list(islice(_examples(dataset), _READ_TWICE))):
        raise ValueError(f"a {split} dataset is empty")
    size = len(dataset) * some[0][0].nbytes if isinstance(dataset, Sized) else 0
    if 2 * size > free_memory():
        raise ValueError(
            f"its {len(dataset):,} examples take {size / 1e9:,.1f} GB, over half of the free "
            "memory; an image folder need not fit in memory"
        )
    if not all(np.array_equal(a[0], b[0]) for a, b in zip(some, _examples(dataset), strict=False)):
        _log.warning(
            "The %s dataset gives other values each time, but is read only once. For augmentation "
            "that is drawn anew, take its random transforms out and set data.augment.",
            split,
        )
    seed_globals(generator(0, "dataset"), torch.device("cpu"))
    return list(_examples(dataset))


def _examples(dataset: Any) -> Iterable[Example]:
    if hasattr(dataset, "__len__") and not isinstance(dataset, torch.utils.data.IterableDataset):
        return (_pair(dataset[index]) for index in range(len(dataset)))
    return map(_pair, dataset)


def _pair(item: Any) -> Example:
    if isinstance(item, Mapping):
        # Beside a label, a mask is one of the inputs.
        label_keys = _LABEL_KEYS if item.keys() & _LABEL_KEYS else ("mask",)
        keys = sorted(item, key=lambda key: key in label_keys)
        if len(keys) < 2 or keys[-1] not in label_keys or keys[-2] in label_keys:
            raise ValueError(f"an example has the keys {keys}; expected inputs and one `label`")
        inputs = {key: item[key] for key in keys[:-1]}
        item = [inputs if len(inputs) > 1 else item[keys[0]], item[keys[-1]]]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise ValueError("each example must be a pair of an input and its target")
    target = mask_values(item[1]) if isinstance(item[1], Image.Image) else _array(item[1])
    if isinstance(item[0], Mapping):
        entries = {str(key): _array(value) for key, value in item[0].items()}
        fields = [(key, array.dtype, array.shape) for key, array in entries.items()]
        return np.array(tuple(entries.values()), fields), target
    return _array(item[0]), target


def _shape(inputs: NDArray[Any]) -> str:
    entries = {key: list(inputs[key].shape) for key in inputs.dtype.names or ()}
    return str(entries or list(inputs.shape))


def _array(value: Any) -> NDArray[Any]:
    if isinstance(value, Image.Image):
        value = value if value.mode == "L" else value.convert("RGB")
    elif isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype is torch.bfloat16 else value).numpy()
    if (array := np.array(value)).dtype.hasobject:
        raise ValueError(f"an example holds a {type(value).__name__}, where a tensor is expected")
    return array
