"""Converts a dataset to an image format, or a list of classes, that was decided elsewhere."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from flwr_baselines.datasets.common.cache import cached
from flwr_baselines.datasets.common.dataset import TEST, Dataset, Format, Labels
from flwr_baselines.datasets.common.names import positions_in
from flwr_baselines.datasets.common.target_arrays import resized_by_nearest
from flwr_baselines.datasets.images.decoding import reshape_all
from flwr_baselines.errors import InputError


def conform(dataset: Dataset, form: Format) -> Dataset:
    if not dataset.has_images:
        return dataset
    height, width = form.size or dataset.size
    channels = form.channels or dataset.channels
    dtype = own = dataset.arrays["x_train"].dtype
    if form.depth and not form.depth.whole and not dataset.as_given:
        dtype = np.dtype(form.depth.dtype)
    if ((height, width), channels, dtype) == (dataset.size, dataset.channels, own):
        return dataset
    if dataset.as_given:
        raise InputError(
            f"the model or data.size asks for {channels}×{height}×{width} images, but a Dataset's "
            "tensors are taken as they are; have its transform make them so"
        )
    if dataset.channels not in (1, channels):
        raise InputError(
            f"the images have {dataset.channels} channels, where {channels} are needed"
        )

    def convert(entry: Path | None) -> Dataset:
        shape = height, width, channels
        images = {
            name: reshape_all(array, shape, dtype, entry and entry / f"{name}.npy")
            for name, array in dataset.arrays.items()
            if name.startswith("x_")
        }
        if dataset.encoding and dataset.encoding.has_target_maps:
            for name in ("y_train", "y_test"):
                images[name] = resized_by_nearest(dataset.arrays[name], (height, width))
        return Dataset.of({**dataset.arrays, **images}, dataset.classes)

    identity = [dataset.sha256, height, width, channels, dtype.str]
    return _described_as(dataset, cached("resized", identity, [], convert))


def with_test_share(dataset: Dataset) -> Dataset:
    """Appends a site's test examples to its client's examples, marked as the test share."""
    arrays = dataset.arrays
    if not len(arrays["y_test"]):
        return dataset

    def join(entry: Path | None) -> Dataset:
        halves = {f"{v}_train": (arrays[f"{v}_train"], arrays[f"{v}_test"]) for v in "xy"}
        joined = {name: np.concatenate(both) for name, both in halves.items()}
        return Dataset.of(
            {**arrays, **joined, "use": uses_with_test_share(dataset)},
            dataset.classes,
            dataset.as_given,
        )

    joined = cached("site", dataset.sha256, [], join) if dataset.has_images else join(None)
    return _described_as(dataset, joined)


def _described_as(source: Dataset, changed: Dataset) -> Dataset:
    names = ("profile", "encoding", "columns", "account", "notes", "faults", "owner_names")
    return replace(changed, **{name: getattr(source, name) for name in names})


def uses_with_test_share(dataset: Dataset) -> Labels:
    return np.concatenate([dataset.uses, np.full(len(dataset.arrays["y_test"]), TEST)])


def relabel(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    """Renumbers the labels to index `classes`, which must include all the dataset's classes."""
    table = np.array(positions_in(classes, dataset.classes), np.int64)
    labels = {name: table[array] for name, array in dataset.arrays.items() if name.startswith("y_")}
    return replace(dataset, arrays={**dataset.arrays, **labels}, classes=list(classes), home=None)
