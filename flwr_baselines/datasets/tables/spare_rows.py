"""Drops the rows of a spreadsheet that are not data: empty rows, totals and footnotes."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np

from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.tables.cells import Sheet
from flwr_baselines.datasets.tables.parsing import as_numbers
from flwr_baselines.errors import InputError

_TOTAL = re.compile(r"(?i)((grand )?totals?|totale|totaal|sum|summe|gesamt|合计|合計|итого):?")
_FOOTNOTE = re.compile(r"(?i)((sources?|notes?|quelle|bron|fuente)\s*:|\*+ |©).+")
_MOST_FOOTNOTES = 10


def drop_spare_rows(sheet: Sheet) -> list[str]:
    """Drops empty rows, a final total and footnotes. Returns warnings about the last two."""
    if not sheet.packed and sheet.columns:
        empty = np.logical_and.reduce([cells.empty for cells in sheet.columns.values()])
        sheet.leave_out(empty, "empty")
    end, notes = len(sheet.rows), list[str]()
    lone = 0 if rules.are_before_third() else _last_rows_with_one_cell(sheet)
    # A total that has only one figure may itself be among the rows with one cell.
    total = next((row for row in range(end - lone - 1, end) if _is_a_total(sheet, row)), None)
    records = end if total is None else total + 1
    while total is None and records > end - lone and _is_a_footnote(sheet, records - 1):
        records -= 1
    if records < end:
        notes.append(f"From row {sheet.rows[records]} on, {sheet.source} has only footnotes.")
        sheet.leave_out(np.arange(end) >= records, "a footnote")
    if total is not None:
        notes.insert(0, f"Row {sheet.rows[total]} of {sheet.source} is a total, and is left out.")
        sheet.leave_out(np.arange(records) == total, "a total")
    return notes


def _texts_in(sheet: Sheet, row: int) -> list[str]:
    columns = [
        *sheet.columns.values(),
        *(() if rules.are_before_third() else sheet.unnamed.values()),
    ]
    return [text for cells in columns if (text := cells.text_in(row))]


def _last_rows_with_one_cell(sheet: Sheet) -> int:
    count, most = 0, min(_MOST_FOOTNOTES, len(sheet.rows) - 1) if len(sheet.columns) > 1 else 0
    while count < most and len(_texts_in(sheet, -1 - count)) == 1:
        count += 1
    return count


def _is_a_footnote(sheet: Sheet, row: int) -> bool:
    return any(map(_FOOTNOTE.fullmatch, _texts_in(sheet, row)))


def _is_a_total(sheet: Sheet, row: int) -> bool:
    """Whether the row is a total. "Total" alone might be a name, so a column must add up too."""
    if row < 2 or not any(map(_TOTAL.fullmatch, _texts_in(sheet, row))):
        return False
    for name, cells in sheet.columns.items():
        above = replace(
            sheet, columns={**sheet.columns, name: cells.at(slice(row + 1))}, guesses=[]
        )
        with suppress(InputError):  # The word may stand in this column.
            if (column := as_numbers([above], name, None)) is not None:
                numbers = column.cells()
                if numbers[-1] and np.isclose(np.nansum(numbers[:-1]), numbers[-1], rtol=1e-3):
                    return True
    return False
