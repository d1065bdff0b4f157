"""Reads tables whose files state their columns' types: Parquet, other Arrow data, and JSON."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.encoding import ITEM
from flwr_baselines.datasets.tables.cells import Cells, Sheet, Stated, column_key
from flwr_baselines.errors import InputError

Objects = Iterator[tuple[int, dict[str, Any]]]

_NESTED = "nested"


def from_arrow(
    source: str, table: Any, classes: Collection[str] = (), chats: Collection[str] = ()
) -> Sheet:
    """Converts an Arrow table into a `Sheet`.

    The columns in `classes` hold class names, even if those look like numbers. Nested records are
    kept only in the columns in `chats`.
    """
    header, columns, packed, nested = [], [], {}, []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_struct(column.type) and "bytes" in column.type.names:
            packed[column_key(name)] = column
            continue
        if column_key(name) in chats and pa.types.is_nested(column.type):
            column = pa.chunked_array([list(map(_with_records, column.to_pylist()))], pa.string())
        stated = Stated.CLASS if name in classes else _stated_by_arrow(column.type)
        try:
            chunks = [_as_text(chunk).dictionary_encode() for chunk in column.chunks]
        except pa.ArrowException:
            nested.append(column_key(name))
            continue
        columns.append(Cells.of(chunks, None if rules.are_before_third() else stated))
        header.append(name)
    sheet = Sheet.named(source, header, columns, np.arange(1, len(table) + 1))
    sheet.packed, sheet.nested = packed, nested
    return sheet


def _is_list(kind: Any) -> bool:
    is_fixed = pa.types.is_fixed_size_list(kind) and not rules.are_before_third()
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or is_fixed)


def _is_number(kind: Any) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def _stated_by_arrow(kind: Any) -> Stated | None:
    if pa.types.is_dictionary(kind):  # pandas' category.
        return Stated.STRING if _stated_by_arrow(kind.value_type) else None
    if _is_list(kind):
        is_numeric = _is_number(kind.value_type) or pa.types.is_boolean(kind.value_type)
        return Stated.LIST_OF_NUMBERS if is_numeric else Stated.LIST
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return Stated.STRING
    return Stated.NUMBER if _is_number(kind) else None


def _as_text(chunk: Any) -> Any:
    if not _is_list(chunk.type):
        return chunk.cast(pa.string()).fill_null("")
    if rules.are_before_third():
        return pc.binary_join(chunk.cast(pa.list_(pa.string())), "|").fill_null("")
    if pa.types.is_nested(chunk.type.value_type):
        raise pa.ArrowInvalid("its items are no single values")
    return pa.array(map(as_cell, chunk.to_pylist()), pa.string())


def json_in_pieces(
    path: Path, encoding: str | None, rows_at_once: int | None, chats: Collection[str] = ()
) -> Iterator[Sheet]:
    """Yields sheets from JSON Lines or one JSON array. The whole file decides the columns."""
    with path.open("rb") as file:
        encoding = encoding or json.detect_encoding(file.read(4))
    with path.open(encoding=encoding) as file:
        is_array = file.read(2**16).lstrip().startswith("[")
    objects: Callable[[], Objects] = partial(_objects_on_lines, path, encoding)
    if is_array:
        objects = partial(enumerate, _objects_in_array(path, encoding), 1)
    kinds: dict[str, set[Any]] = defaultdict(set)
    for _, row in objects():
        for key, value in row.items():
            kinds[key].add(_kind_of(value))
    if not kinds:
        raise InputError(f"{path} is empty")
    is_old = rules.are_before_third()
    kept = {key for key in kinds if column_key(key) in chats}
    header = [key for key, own in kinds.items() if is_old or _NESTED not in own or key in kept]
    cells = {key: _with_records if key in kept else as_cell for key in header}
    rows = ((number, [cells[key](row.get(key)) for key in header]) for number, row in objects())
    stated = [None if is_old or key in kept else _stated_by_json(kinds[key]) for key in header]
    while len((sheet := Sheet.of(str(path), header, islice(rows, rows_at_once), stated)).rows):
        sheet.nested = [column_key(key) for key in kinds.keys() - set(header)]
        yield sheet


def _objects_on_lines(path: Path, encoding: str) -> Objects:
    with path.open(encoding=encoding) as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    if not isinstance(row := json.loads(line), dict):
                        raise ValueError("it is no object")
                    yield number, row
            except (ValueError, RecursionError) as error:
                problem = f"expected one JSON object on each line, or an array of them, but {error}"
                raise InputError(f"{path}, row {number}: {problem}") from None


def _objects_in_array(path: Path, encoding: str) -> list[dict[str, Any]]:
    try:
        rows: list[Any] = json.loads(path.read_text(encoding))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not an array of JSON objects: {error}") from None
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict):
            raise InputError(f"{path}, row {number}: expected an object with a key for each column")
    return rows


def _kind_of(value: Any) -> Any:
    """Returns the kind of column that a value suggests. None for a missing value or for ""."""
    if isinstance(value, list):
        if any(isinstance(item, list | dict) for item in value):
            return _NESTED
        return (
            Stated.LIST if any(isinstance(item, str) for item in value) else Stated.LIST_OF_NUMBERS
        )
    if isinstance(value, dict):
        return _NESTED
    if value is None or value == "":
        return None
    return {str: Stated.STRING, bool: bool}.get(type(value), Stated.NUMBER)


def _stated_by_json(kinds: set[Any]) -> Stated | None:
    """Returns the type that a column's values state, or None if their types are mixed.

    In a column that has lists, a single value counts as a list of one item.
    """
    found = kinds - {None}
    if found & {Stated.LIST, Stated.LIST_OF_NUMBERS}:
        return Stated.LIST if found & {Stated.LIST, Stated.STRING} else Stated.LIST_OF_NUMBERS
    return found.pop() if len(found) == 1 and bool not in found else None


def _with_records(value: Any) -> str:
    return json.dumps(value, default=str) if _kind_of(value) == _NESTED else as_cell(value)


def as_cell(value: Any) -> str:
    if not isinstance(value, list):
        return "" if value is None else str(value)
    if rules.are_before_third():
        return "|".join(map(as_cell, value))
    return "".join(ITEM + _as_item(item) for item in value) or ITEM


def _as_item(item: Any) -> str:
    is_whole = isinstance(item, bool) or (isinstance(item, float) and item.is_integer())
    return str(int(item)) if is_whole else as_cell(item)
