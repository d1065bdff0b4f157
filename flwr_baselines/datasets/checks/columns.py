"""Warns about input columns that would inflate a score, or that were misread."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_baselines.datasets.common.columns import Column

_FEWEST_ROWS = 50
_ROWS_TRIED = 4000
_MOST_NAMED = 5
# A column leaks the target if it leaves at most this share of the error of guessing without it.
_ERROR_LEFT = 0.02
_MANY_CATEGORIES = 20
_NUMBER_WITH_UNIT = re.compile(r"([^\d\s]{1,4} )?[-+<>~]?\d[\d.,]* ?[^\d\s]{0,8}")


def doubts_about_columns(
    inputs: Mapping[str, Column],
    targets: Mapping[str, Column],
    training: NDArray[np.bool_],
    has_classes: bool,
) -> list[str]:
    """Returns warnings about columns that number the rows, leak the target or contain units."""
    rows = np.flatnonzero(training)
    if len(rows) < _FEWEST_ROWS:
        return []
    # In random order, so that ties are not broken by a file that is sorted by its target.
    tried = np.random.default_rng(0).permutation(rows)[:_ROWS_TRIED]
    counters = [name for name, column in inputs.items() if _counts_rows(column, rows, tried)]
    leaks = []
    if len(targets) == 1 and ((target := next(iter(targets.values()))).is_numeric or has_classes):
        wanted = _as_numbers(target.at(tried))
        for name, column in inputs.items():
            if name not in counters and _gives_away(column.at(tried), wanted, has_classes):
                leaks.append(name)
    with_units = [name for name, column in inputs.items() if _has_units(column)]
    doubts = (
        (counters, "counts the rows, so a model may learn the file's order; data.ignore drops it"),
        (
            leaks,
            "alone gives the target away; if it is a result of the target, data.ignore drops it",
        ),
        (
            with_units,
            "has numbers with units or signs, and each counts as a category; remove those",
        ),
    )
    return [
        f"The column {name} {doubt}." for names, doubt in doubts for name in names[:_MOST_NAMED]
    ]


def _as_numbers(column: Column) -> NDArray[Any]:
    """Returns the column as numbers. A name becomes its rank in alphabetical order."""
    if column.is_numeric:
        return column.cells()
    used, codes = np.unique(column.codes, return_inverse=True)
    places: NDArray[Any] = np.unique(column.values[used].astype(str), return_inverse=True)[1][codes]
    return places


def _counts_rows(column: Column, rows: NDArray[np.int64], tried: NDArray[np.int64]) -> bool:
    """Whether the column looks like a row number.

    That means whole numbers that differ in nearly every row, and that either rise or fall with the
    rows or leave few gaps.
    """
    if not column.is_numeric:
        return False
    some = column.at(tried).cells()
    if (some % 1 != 0).any() or len(np.unique(some)) < 0.99 * len(some):
        return False
    numbers = column.at(rows).cells()
    rising = np.mean(np.diff(numbers) > 0)
    return bool(max(rising, 1 - rising) > 0.95 or np.ptp(numbers) < 2 * len(column.codes))


def _gives_away(column: Column, wanted: NDArray[Any], has_classes: bool) -> bool:
    """Whether the column leaks the target: sorted by it, neighbouring rows share their target."""
    values = _as_numbers(column)
    ordered = wanted[np.argsort(values, kind="stable")]
    if not has_classes:
        return bool(np.mean(np.diff(ordered) ** 2) < _ERROR_LEFT / 2 * wanted.var())
    shares = np.unique(wanted, return_counts=True)[1] / len(wanted)
    errors = np.count_nonzero(ordered[1:] != ordered[:-1])
    # Even a perfect column errs at each border between two runs of one class.
    borders = len(shares) - 1
    if len(distinct := np.unique(values)) <= _MANY_CATEGORIES:
        borders = max(borders, len(distinct) - 1)
    by_chance = len(wanted) * (1 - (shares**2).sum())
    return bool(by_chance > 4 * borders > 0 and errors - borders <= _ERROR_LEFT * by_chance)


def _has_units(column: Column) -> bool:
    if column.is_numeric or len(names := column.present()) <= _MANY_CATEGORIES:
        return False
    return sum(bool(_NUMBER_WITH_UNIT.fullmatch(name)) for name in names) > 0.9 * len(names)
