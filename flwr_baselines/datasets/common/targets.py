"""Summarises a table's target columns, and encodes them as labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.tasks.targets import Targets
from flwr_baselines.datasets.common.columns import Column, Summary, names_of, spreads_of
from flwr_baselines.datasets.common.encoding import MOST_CATEGORIES, Encoding, labels_in
from flwr_baselines.datasets.common.names import positions_in

MOST_CLASSES = 100_000


def summarise_targets(
    targets: Mapping[str, Column],
    wanted: Targets | None,
    training: NDArray[np.bool_],
    owners: NDArray[Any],
) -> dict[str, Summary]:
    """Summarises each target column. Scales come from the training rows, classes from all rows."""
    _require_fit(targets, wanted)
    found = {}
    for name, column in targets.items():
        if wanted == "labels" and not column.is_numeric:
            listed = {label for cell in column.present() for label in labels_in(cell)}
            found[name] = Summary(names=[sorted(listed)], has_text=True)
        elif not column.is_numeric:
            found[name] = Summary(names=names_of(column, owners), has_text=True)
        else:
            spreads = spreads_of(column.at(training), owners[training])
            if wanted == "class" or (wanted is None and _could_be_classes(column)):
                found[name] = Summary(spreads, [column.as_names().present()])
            else:
                found[name] = Summary(spreads, continuous=True)
        if (count := len(found[name].all_names)) > MOST_CLASSES:
            raise ValueError(f"{name} has {count:,} classes, and the limit is {MOST_CLASSES:,}")
    return found


def encode_targets(targets: Mapping[str, Column], encoding: Encoding) -> NDArray[Any]:
    first, outputs = next(iter(targets.values())), encoding.outputs
    if encoding.targets == "class":
        named = first.as_names()
        used = np.unique(named.codes)
        table = np.zeros(len(named.values), np.int64)
        table[used] = positions_in(outputs, named.values[used])
        classes: NDArray[Any] = table[named.codes]
        return classes
    if not first.is_numeric:
        place = {name: index for index, name in enumerate(outputs)}
        marks = np.zeros((len(first.values), len(outputs)), np.float32)
        for row, cell in zip(marks, first.values, strict=True):
            row[[place[label] for label in labels_in(cell) if label in place]] = 1
        listed: NDArray[Any] = marks[first.codes]
        return listed
    labels = np.empty((len(first.codes), len(outputs)), np.float32)
    for index, name in enumerate(outputs):
        mean, deviation = encoding.target_scales[index] if encoding.target_scales else (0, 1)
        labels[:, index] = (targets[name].cells() - mean) / deviation
    return labels


def _could_be_classes(column: Column) -> bool:
    numbers = np.unique(column.cells())
    return len(numbers) <= MOST_CATEGORIES and not (numbers % 1).any()


def _require_fit(targets: Mapping[str, Column], wanted: Targets | None) -> None:
    if wanted == "token" and targets:
        raise ValueError("next_token learns a text from itself, and takes no target")
    if wanted == "mask":
        raise ValueError(
            "this task needs a mask for each image: in a table, a target column of image files"
        )
    if wanted not in ("token", None) and not targets:
        raise ValueError("this task needs a target")
    if wanted == "class" and len(targets) > 1:
        raise ValueError(f"a class is one target, not {len(targets)}; multilabel takes several")
    for name, column in targets.items():
        if not column.is_numeric and (len(targets) > 1 or wanted in ("number", "standardised")):
            raise ValueError(f"the target {name} holds text, such as {column.present()[0]!r}")
        if wanted == "labels" and column.is_numeric and {*column.present()} - {0, 1}:
            raise ValueError(f"as a label, the target {name} must be 0 or 1")
