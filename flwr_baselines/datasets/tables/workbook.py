"""Reads a sheet of an Excel or OpenDocument workbook, using python-calamine."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr_baselines.datasets.common.account import Guess
from flwr_baselines.datasets.tables import grid
from flwr_baselines.datasets.tables.cells import Dialect, Sheet, Stated, column_key
from flwr_baselines.errors import InputError, KeyProblem, suggest
from flwr_baselines.host import extras


def read_workbook(path: Path, dialect: Dialect) -> Sheet:
    """Reads the sheet that the config names, or else the first with the config's columns."""
    calamine = extras.require("python_calamine", "data.root")
    try:
        with path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
        names: list[str] = book.sheet_names
        if dialect.sheet is not None and dialect.sheet not in names:
            hint = suggest(dialect.sheet, names)
            raise KeyProblem("data.sheet", f"{path} has no sheet {dialect.sheet}; {hint}")
        faults = []
        for name in [dialect.sheet] if dialect.sheet else names:
            values = book.get_sheet_by_name(name).to_python(skip_empty_area=False)
            rows = [[*map(_as_text, row)] for row in values]
            try:
                header = grid.find_header(f"{path} ({name})", rows[: grid.LOOKED_AT], dialect)
                break
            except InputError as fault:
                faults.append(fault)
        else:
            raise faults[0]
    except calamine.CalamineError as error:
        problem = f"is an archive or a damaged workbook ({error}); unpack it, or save it again"
        raise InputError(f"{path} {problem}") from None
    sheet = grid.sheet_below(f"{path} ({name})", header, rows[header.row :], dialect, None)
    for place, key in enumerate(map(column_key, header.names)):
        kinds = {type(row[place]) for row in values[header.row :] if row[place] != ""}
        if key in sheet.columns and kinds and kinds <= {int, float}:
            sheet.columns[key] = replace(sheet.columns[key], stated=Stated.NUMBER)
    if dialect.sheet is None and (others := [other for other in names if other != name]):
        sheet.guesses.append(Guess(f"The table is the sheet {name} of {path}", "data.sheet"))
        sheet.notes.append(
            f"Of {path}, only the sheet {name} is read, and not {', '.join(others)}. "
            "data.sheet chooses another."
        )
    return sheet


def _as_text(value: Any) -> str:
    """Converts a cell to text, without the .0 that a workbook's floats give whole numbers."""
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
