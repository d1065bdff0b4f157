"""Turns arrays into `Records`, for all data other than images with one class each.

That covers rows of numbers, other kinds of targets, and sequences.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.tasks.targets import Targets
from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.common.dataset import USES, tokens_in
from flwr_baselines.datasets.common.target_arrays import TargetArrays
from flwr_baselines.datasets.records import NOBODY, Ready, Records


def as_records(
    splits: Sequence[str],
    inputs: Sequence[NDArray[Any]],
    targets: Sequence[NDArray[Any]],
    owned: Mapping[str, NDArray[Any]],
    kind: Targets | None,
    as_given: bool,
) -> Records:
    """Joins the splits into `Records`. `inputs` and `targets` have one array for each split."""
    sizes = [len(own) for own in inputs]
    x, y = (np.concatenate([a for a in each if len(a)]) for each in (inputs, targets))
    uses = np.repeat(np.array([USES[split] for split in splits], np.int8), sizes)
    each = [owned.get(s, np.full(size, NOBODY)) for s, size in zip(splits, sizes, strict=True)]
    owners = np.concatenate(each) if owned else None
    tokens = tokens_in(x)
    in_step = tokens is not None and tokens.shape == y.shape and y.dtype.kind in "iu"
    if kind == "token" or (kind is None and in_step and y.max() > 1):
        if tokens is None or not in_step:
            raise ValueError("next_token needs whole numbers, N×T, as inputs and as their labels")
        if (tokens == y)[y >= 0].all():
            raise ValueError("the labels are the inputs; each must be the token after its input")
        return Records(
            Ready(x.astype(x.dtype if x.dtype.names else np.int64), False),
            y.astype(np.int64),
            uses,
            owners,
        )
    columns = _targets(y, kind, x.shape[1:3] if x.ndim == 4 else None)
    if as_given or x.ndim > 2:
        return Records(Ready(x, not as_given), columns, uses, owners)
    if x.dtype.kind not in "biuf" or np.isinf(x).any():
        raise ValueError("its inputs must be numbers, or NaN where one is missing")
    return Records(_columns("x", x), columns, uses, owners)


def _targets(
    y: NDArray[Any], kind: Targets | None, image_size: tuple[int, ...] | None
) -> dict[str, Column] | TargetArrays:
    if kind == "mask" or (kind is None and y.ndim > 2 and image_size):
        return TargetArrays.masks(y, image_size)
    if kind == "number" and y.ndim > 2:
        return TargetArrays.numbers(y, image_size)
    if y.ndim > 2 or (y.dtype.kind == "f" and not np.isfinite(y).all()):
        raise ValueError("each target must be a class, a finite number, or a row of numbers")
    return {"y": Column.of(y)} if y.ndim == 1 else _columns("y", y)


def _columns(letter: str, matrix: NDArray[Any]) -> dict[str, Column]:
    digits = len(str(matrix.shape[1] - 1))
    return {f"{letter}{k:0{digits}d}": Column.of(column) for k, column in enumerate(matrix.T)}
