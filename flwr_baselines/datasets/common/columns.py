"""Defines a table column of numbers or names, and the summary of it that an owner may share."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[Any] | slice


@dataclass(frozen=True)
class Column:
    """A column stored as values and per-row indices, so that a repeated name is kept once.

    A missing value is NaN, or the empty string.
    """

    values: NDArray[Any]
    """float64, or objects that are `str`."""
    codes: NDArray[Any]
    """For each row, the index of its value in `values`."""

    @classmethod
    def of(cls, cells: Sequence[Any] | NDArray[Any]) -> "Column":
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
            return cls(cells.astype(np.float64), np.arange(len(cells), dtype=np.int32))
        places: dict[str, int] = {}
        codes = [places.setdefault(str(cell), len(places)) for cell in cells]
        return cls(np.array(list(places), object), np.array(codes, np.int32))

    @property
    def is_numeric(self) -> bool:
        return self.values.dtype.kind == "f"

    @property
    def lacks(self) -> NDArray[np.bool_]:
        """For each row, whether its value is missing."""
        lacking: NDArray[np.bool_] = np.isnan(self.values) if self.is_numeric else self.values == ""
        return lacking[self.codes]

    def at(self, rows: Rows) -> "Column":
        return Column(self.values, self.codes[rows])

    def cells(self) -> NDArray[Any]:
        found: NDArray[Any] = self.values[self.codes]
        return found

    def present(self) -> list[Any]:
        """Returns the distinct values that occur in at least one row."""
        used = np.bincount(self.codes[~self.lacks], minlength=len(self.values)) > 0
        return list(dict.fromkeys(self.values[used].tolist()))

    def as_names(self) -> "Column":
        if not self.is_numeric:
            return self
        distinct, places = np.unique(self.values, return_inverse=True)
        return Column(np.array([*map(_name_of, distinct.tolist())], object), places[self.codes])


def _name_of(number: float) -> str:
    return "" if math.isnan(number) else str(int(number)) if number.is_integer() else repr(number)


@dataclass(frozen=True)
class Summary:
    """Statistics of a column. Each owner has its own entries, so pooling just joins the lists."""

    spreads: list[tuple[int, float, float]] = field(default_factory=list)
    """For numbers: each owner's count, mean, and sum of squared deviations."""
    names: list[list[str]] = field(default_factory=list)
    """The owners' categories, or their numbers if those could be classes."""
    has_text: bool = False
    continuous: bool = False
    """Whether the column's numbers are quantities rather than classes."""
    withheld: bool = False
    """Whether the site withholds the column's whole numbers, as they do not look like classes."""

    @classmethod
    def pooled(cls, each: Sequence["Summary"]) -> "Summary":
        return cls(
            [spread for summary in each for spread in summary.spreads],
            [names for summary in each for names in summary.names],
            any(summary.has_text for summary in each),
            any(summary.continuous for summary in each),
            any(summary.withheld for summary in each),
        )

    @property
    def all_names(self) -> set[str]:
        return {name for names in self.names for name in names}

    @property
    def scale(self) -> tuple[float, float]:
        """The pooled mean and standard deviation. With exact `fsum`, owner order is irrelevant."""
        count = max(sum(n for n, _, _ in self.spreads), 1)
        mean = math.fsum(n * own for n, own, _ in self.spreads) / count
        squares = math.fsum(inner + n * (own - mean) ** 2 for n, own, inner in self.spreads)
        deviation = math.sqrt(squares / count)
        return mean, deviation if deviation > 1e-14 * abs(mean) else 1.0


def spreads_of(column: Column, owners: NDArray[Any]) -> list[tuple[int, float, float]]:
    """Returns each owner's count, mean and sum of squared deviations.

    `bincount` adds in row order, so the result equals what the owner's site computes alone.
    """
    known = ~column.lacks
    numbers, owners = column.at(known).cells(), owners[known]
    counts = np.bincount(owners)
    means = np.bincount(owners, numbers) / counts.clip(min=1)
    numbers -= means[owners]
    squares = np.bincount(owners, np.square(numbers, out=numbers))
    each: Iterable[Any] = zip(counts.tolist(), means.tolist(), squares.tolist(), strict=True)
    return [spread for spread in each if spread[0]]


def names_of(column: Column, owners: NDArray[Any]) -> list[list[str]]:
    """Returns the names that each owner has. Identical lists appear only once."""
    known, width = ~column.lacks, len(column.values)
    pairs = np.unique(owners[known].astype(np.int64) * width + column.codes[known])
    each = np.split(pairs % width, np.flatnonzero(np.diff(pairs // width)) + 1)
    return [*map(list, dict.fromkeys(tuple(sorted({*column.values[own]})) for own in each))]
