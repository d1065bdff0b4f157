"""Reads a column as numbers, names or lists of labels, trusting any type that its file states."""

import ast
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.common.encoding import ITEM, labels_in
from flwr_baselines.datasets.tables import parsing
from flwr_baselines.datasets.tables.cells import Sheet, Stated
from flwr_baselines.datasets.tables.typed import as_cell
from flwr_baselines.errors import InputError, KeyProblem

LISTS = (Stated.LIST, Stated.LIST_OF_NUMBERS)
_FEW_CATEGORIES = 20


@dataclass(frozen=True)
class ColumnReader:
    """Reads columns across all files of one table, following the config's keys."""

    sheets: Sequence[Sheet]
    categorical: Collection[str]
    numeric: Collection[str]
    decimal: str | None

    def stated(self, name: str) -> Stated | None:
        """Returns the column's stated type, if all files with values in the column agree on it."""
        each = (sheet.columns[name] for sheet in self.sheets)
        kinds = {cells.stated for cells in each if cells.stated or not cells.empty.all()}
        if len(kinds) > 1 and kinds <= set(LISTS):
            return Stated.LIST
        return kinds.pop() if len(kinds) == 1 else None

    def is_guessed(self, name: str) -> bool:
        """Whether neither the file nor the config says if the column holds numbers."""
        stated = self.stated(name)
        is_open = stated is None or (stated is Stated.STRING and not self._has_typed_numbers)
        return is_open and name not in self.categorical and name not in self.numeric

    def as_input(self, name: str) -> dict[str, Column]:
        """Reads an input column.

        Lists of numbers that all have one length give a column for each position. Any other lists
        give no column.
        """
        stated = self.stated(name)
        if stated in LISTS:
            return self._by_place(name) or {}
        if stated is Stated.NUMBER or name in self.numeric or self.is_guessed(name):
            return {name: self._parsed(name, any_case=True)}
        names = self._names(name, any_case=True)
        if stated is Stated.STRING and name not in self.categorical:
            self._require_no_numbers(name, names)
        return {name: names}

    def as_target(self, name: str, wanted: str | None) -> dict[str, Column]:
        """Reads a target column as the `wanted` kind of target. Lists of labels stay one column."""
        stated = self.stated(name)
        takes_numbers = wanted in ("number", "standardised")
        if stated in LISTS:
            return self._listed_target(name, wanted, takes_numbers)
        if stated in (Stated.STRING, Stated.CLASS) and not (takes_numbers or name in self.numeric):
            if stated is Stated.CLASS or self._has_typed_numbers:
                return {name: with_truths(parsing.as_stated_names(self.sheets, name))}
            column = self._parsed(name)
            are_whole = column.is_numeric and not np.nan_to_num(column.values % 1).any()
            return {name: column.as_names() if are_whole and wanted != "labels" else column}
        return {name: self._parsed(name)}

    def as_label_lists(self, name: str) -> dict[str, Column]:
        """Reads the single target column of a multilabel task."""
        if self.stated(name) in LISTS:
            return self._listed_target(name, "labels", takes_numbers=False)
        return {name: with_truths(parsing.as_label_lists(self.sheets, name))}

    @property
    def _has_typed_numbers(self) -> bool:
        return any(sheet.states_numbers for sheet in self.sheets)

    def _parsed(self, name: str, any_case: bool = False) -> Column:
        if name not in self.categorical:
            numbers = parsing.as_numbers(self.sheets, name, self.decimal)
            if numbers is not None:
                return numbers
            if name in self.numeric:
                raise KeyProblem("data.numeric", f"most cells of the column {name} are no numbers")
        return self._names(name, any_case)

    def _names(self, name: str, any_case: bool) -> Column:
        return with_truths(parsing.as_names(self.sheets, name, any_case))

    def _require_no_numbers(self, name: str, names: Column) -> None:
        if len(names.present()) > _FEW_CATEGORIES and not names.is_numeric:
            try:
                numbers = parsing.as_numbers(self.sheets, name, self.decimal or ".")
            except InputError:
                return
            if numbers is not None:
                raise InputError(
                    f"{self.sheets[0].source} stores the column {name} as text, such as "
                    f"{names.present()[0]!r}; name it in data.numeric or in data.categorical"
                )

    def _listed_target(
        self, name: str, wanted: str | None, takes_numbers: bool
    ) -> dict[str, Column]:
        if places := self._by_place(name):
            values = np.nan_to_num(np.concatenate([column.values for column in places.values()]))
            if takes_numbers or np.isin(values, (0, 1)).all() or (values % 1).any():
                return places
        lists = parsing.as_stated_names(self.sheets, name)
        lengths = {len(labels_in(cell)) for cell in lists.present()}
        if wanted != "labels" and (lengths == {1} or (wanted and lengths <= {0, 1})):
            alone = np.array([cell.strip(ITEM).strip() for cell in lists.values], object)
            return {name: Column(alone, lists.codes)}
        if wanted not in (None, "labels"):
            raise KeyProblem("task", f"the target {name} holds lists of labels; take multilabel")
        return {name: lists}

    def _by_place(self, name: str) -> dict[str, Column] | None:
        if self.stated(name) is not Stated.LIST_OF_NUMBERS:
            return None
        lists = parsing.as_text(self.sheets, name)
        items = [cell.split(ITEM)[1:] for cell in lists.values]
        lengths = {len(own) for own in items if own}
        if len(lengths) != 1 or (length := lengths.pop()) < 2:
            return None
        rows = ([item or "nan" for item in own] or ["nan"] * length for own in items)
        matrix, digits = np.array(list(rows), np.float64), len(str(length - 1))
        if np.isinf(matrix).any():
            raise InputError(f"{self.sheets[0].source}: the column {name} has an infinite number")
        return {
            f"{name}[{k:0{digits}d}]": Column(own, lists.codes) for k, own in enumerate(matrix.T)
        }


def with_truths(names: Column) -> Column:
    """Converts a column of only true and false into the numbers 1 and 0."""
    lowered = np.array([value.lower() for value in names.values], object)
    if not {*lowered} <= {"true", "false", ""}:
        return names
    return Column(
        np.select([lowered == "true", lowered == "false"], [1.0, 0.0], np.nan), names.codes
    )


def read_written_lists(sheets: Sequence[Sheet], name: str) -> None:
    """Turns cells such as ['a', 'b'], as pandas writes lists into a CSV file, back into lists."""
    each = [sheet.columns[name] for sheet in sheets]
    if rules.are_before_third() or any(cells.stated not in (None, Stated.STRING) for cells in each):
        return
    try:
        lists = [[_written_list(text.as_py()) for text in cells.texts] for cells in each]
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        return
    found = [items for own in lists for items in own if items is not None]
    if any(len(items) != 1 for items in found):
        has_words = any(isinstance(item, str) for items in found for item in items)
        stated = Stated.LIST if has_words else Stated.LIST_OF_NUMBERS
        for sheet, cells, own in zip(sheets, each, lists, strict=True):
            texts = pa.array(map(as_cell, own), pa.string())
            sheet.columns[name] = replace(cells, texts=texts, stated=stated)


def _written_list(text: str) -> list[object] | None:
    """Parses a list of plain values. Empty text gives None, and other text raises `ValueError`."""
    if not text:
        return None
    items = ast.literal_eval(text) if text.startswith("[") else None
    if not isinstance(items, list) or not all(isinstance(i, str | int | float) for i in items):
        raise ValueError(text)
    return items
