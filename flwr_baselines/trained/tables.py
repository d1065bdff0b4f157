"""A new table, read piece by piece. The run's encoding says what each column holds."""

import copy
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from flwr_baselines.config.schema import DataConfig
from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.common.encoding import Encoding
from flwr_baselines.datasets.tables import parsing
from flwr_baselines.datasets.tables.cells import Dialect, Sheet, column_key
from flwr_baselines.datasets.tables.column_kinds import LISTS, with_truths
from flwr_baselines.datasets.tables.conversations import USUAL_COLUMNS
from flwr_baselines.datasets.tables.files import read_in_pieces
from flwr_baselines.datasets.tables.image_columns import files_in_column, image_column
from flwr_baselines.datasets.tables.roles import Roles
from flwr_baselines.datasets.tables.spare_rows import drop_spare_rows
from flwr_baselines.datasets.tables.typed import from_arrow
from flwr_baselines.datasets.text.chats import USER, Chat
from flwr_baselines.errors import InputError, KeyProblem, suggest

_log = logging.getLogger(__name__)


def dialect_of(keys: DataConfig, named: list[str], encoding: Encoding | None) -> Dialect:
    stated = {
        f.name: getattr(keys, f.name) for f in fields(Dialect) if f.name in type(keys).model_fields
    }
    has_chats = encoding is not None and encoding.targets == "response"
    chats = [*chat_roles(keys).chat_columns.names, *USUAL_COLUMNS] if has_chats else []
    return Dialect(named=named, chats=chats, **stated)


def chat_roles(keys: DataConfig) -> Roles:
    return Roles(prompt=keys.prompt or (), response=keys.response, messages=keys.messages)


def chats_in(sheet: Sheet, keys: DataConfig) -> tuple[list[Chat], bool]:
    """Return a chat for each row, and whether the table has the responses too."""
    stated = chat_roles(keys).chat_columns
    columns = stated.completed(sheet, needs_response=False)
    with suppress(KeyProblem):
        columns = stated.completed(sheet)
    chats = [
        chat if any(turn["role"] == USER for turn in chat) else [{"role": USER, "content": ""}]
        for chat in columns.chats_in(sheet)
    ]
    return chats, bool(columns.response or columns.messages)


def needed_columns(keys: DataConfig, encoding: Encoding | None) -> list[str]:
    """The names of the columns that a new table must have.

    Inputs such as vector[0] and vector[1] came from one column of lists, which is named once.
    """
    if encoding is None or encoding.inputs == "pixels":
        return []
    if encoding.targets == "response":
        stated = chat_roles(keys).chat_columns
        return [*stated.prompt, *stated.messages]
    if encoding.is_text:
        return [column_key(keys.text or "text")]
    names = (*encoding.numbers, *encoding.categories)
    return list(dict.fromkeys(_list_of(name, encoding) or name for name in names))


def _list_of(name: str, encoding: Encoding) -> str | None:
    found = re.fullmatch(r"(.+)\[([0-9]+)\]", name)
    is_place = found and f"{found[1]}[{'0' * len(found[2])}]" in encoding.numbers
    return found[1] if found and is_place else None


def require_columns(sheet: Sheet, names: list[str]) -> None:
    for name in (name for name in names if name not in (*sheet.columns, *sheet.packed)):
        hint = suggest(name, list(sheet.columns)[:30])
        raise InputError(f"{sheet.source} has no column {name}, which the model needs; {hint}")


def pieces_of(
    table: Any, keys: DataConfig, encoding: Encoding | None, rows_at_once: int
) -> Iterator[tuple[Sheet, Path]]:
    """Yield the table in pieces, each with the folder that its image paths are relative to."""
    needed = needed_columns(keys, encoding)
    dialect = dialect_of(keys, needed, encoding)
    if not isinstance(table, Path):
        require_columns(sheet := _in_memory(table, dialect), needed)
        yield sheet, Path()
        return
    sheets, evidence = read_in_pieces(table, dialect, rows_at_once), None
    following = next(sheets, None)
    while following is not None:
        sheet, following = following, next(sheets, None)
        require_columns(sheet, needed)
        # All pieces must agree on the decimal separator.
        if following is not None and evidence is None:
            evidence = parsing.decimal_evidence(sheet)
        sheet.decimal_evidence = evidence
        if following is None:
            _drop_spare_ending(sheet)
        if len(sheet.rows):
            yield sheet, table.parent


def _in_memory(table: Any, dialect: Dialect) -> Sheet:
    try:
        if isinstance(table, list):
            names = dict.fromkeys(name for row in table for name in row)
            table = {name: [row.get(name) for row in table] for name in names}
        if isinstance(table, Mapping):
            table = {str(name): _as_array(cells) for name, cells in table.items()}
        return from_arrow("the input", pa.table(table), chats=dialect.chats)
    except (pa.ArrowException, TypeError) as error:
        raise InputError(f"the input cannot be read as a table: {error}") from None


def _as_array(cells: Any) -> Any:
    """Convert cells to an Arrow array.

    Cells of mixed types, such as numbers with "" for a missing value, become text and are then
    parsed as in a CSV file.
    """
    try:
        return pa.array(cells, from_pandas=True)
    except pa.ArrowException:
        return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())


def _drop_spare_ending(sheet: Sheet) -> None:
    """Drop totals, footnotes and empty rows from the table's end. Other rows get a prediction."""
    for note in drop_spare_rows(records := copy.deepcopy(sheet)):
        _log.warning("%s", note)
    if len(sheet.columns) > 1:
        sheet.leave_out(sheet.rows > records.rows.max(initial=0), "no record")


def input_columns(sheet: Sheet, keys: DataConfig, encoding: Encoding) -> dict[str, Column]:
    reader = Roles(decimal=keys.decimal).reader([sheet])
    columns = {name: parsing.as_names([sheet], name, True) for name in encoding.categories}
    for name in (name for name in needed_columns(keys, encoding) if name not in columns):
        if name not in encoding.numbers and reader.stated(name) in LISTS:
            columns |= reader.as_input(name)
        else:
            columns[name] = _numbers(sheet, name, reader.decimal)
    for name in (name for name in encoding.numbers if name not in columns):
        raise InputError(f"{sheet.source} has no lists of numbers with the place {name}")
    return columns


def _numbers(sheet: Sheet, name: str, decimal: str | None) -> Column:
    numbers, others = parsing.numbers_in(sheet, name, decimal)
    cells = sheet.columns[name]
    if (faulty := others[cells.codes]).any():
        if (truths := with_truths(parsing.as_names([sheet], name))).is_numeric:
            return truths
        text = cells.text_in(int(faulty.argmax()))
        problem = f"{text[:40]!r} is no number, and the model takes numbers there"
        raise InputError(f"{sheet.place(faulty, name)}: {problem}")
    return Column(numbers, cells.codes)


def texts_in(sheet: Sheet, keys: DataConfig) -> NDArray[Any]:
    return np.asarray(parsing.as_text([sheet], column_key(keys.text or "text")).cells())


def image_files(sheet: Sheet, keys: DataConfig, folder: Path) -> list[Any]:
    aside = {column_key(name) for name in (*(keys.target or ()), *(keys.ignore or ()))}
    name = image_column([sheet], [n for n in (*sheet.columns, *sheet.packed) if n not in aside])
    if name is None:
        raise InputError(f"{sheet.source} has no column of image files, which the model needs")
    return files_in_column(sheet, name, folder)
