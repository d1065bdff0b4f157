"""A table file of any format, read into cells."""

import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from flwr_baselines.datasets.tables.cells import Cells, Sheet, column_key
from flwr_baselines.datasets.tables.delimited import read_delimited
from flwr_baselines.errors import InputError
from flwr_baselines.host.resources import free_memory

MOST_BYTES = 2 * 10**9
_ROOM_NEEDED = 5


def require_within_limit(paths: Sequence[Path]) -> None:
    size = sum(map(_unpacked_size, paths))
    if size > (limit := min(MOST_BYTES, free_memory() // _ROOM_NEEDED)):
        raise InputError(
            f"the table {paths[0]} has {size / 1e9:,.1f} GB. The limit is {MOST_BYTES / 1e9:g} GB, "
            f"or a fifth of the free memory, which makes {limit / 1e9:,.1f} GB here"
        )


def read_sheet(path: Path, named: Collection[str]) -> Sheet:
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0") or start[:2] == b"\x1f\x8b":
            raise InputError(f"{path} is a workbook or an archive; save or unpack it as CSV")
        if start == b"PAR1":
            return from_arrow(str(path), pq.read_table(path))
        if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
            return _read_json_lines(path)
        return read_delimited(path, named)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read as a table: {error}") from None


def from_arrow(source: str, table: Any) -> Sheet:
    header, columns, packed, others = [], [], {}, []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_struct(column.type) and "bytes" in column.type.names:
            packed[column_key(name)] = column
            continue
        try:
            columns.append(
                Cells.of([_as_text(chunk).dictionary_encode() for chunk in column.chunks])
            )
            header.append(name)
        except pa.ArrowException:
            others.append(name)
    sheet = Sheet.named(source, header, columns, np.arange(1, len(table) + 1))
    sheet.packed = packed
    sheet.notes += [f"The column {n} of {source} is nested, and is not used." for n in others]
    return sheet


def _as_text(chunk: Any) -> Any:
    if pa.types.is_list(chunk.type) or pa.types.is_large_list(chunk.type):
        return pc.binary_join(chunk.cast(pa.list_(pa.string())), "|").fill_null("")
    return chunk.cast(pa.string()).fill_null("")


def _unpacked_size(path: Path) -> int:
    try:
        facts = pq.read_metadata(path) if path.suffix.lower() == ".parquet" else None
    except (OSError, pa.ArrowException):
        facts = None  # Reading it says why.
    if facts is None:
        return path.stat().st_size
    # It holds a column of equal cells in a few bytes.
    stored = sum(facts.row_group(k).total_byte_size for k in range(facts.num_row_groups))
    return int(max(stored, 2 * facts.num_rows * facts.num_columns))


def _read_json_lines(path: Path) -> Sheet:
    header = list(dict.fromkeys(key for _, row in _objects(path) for key in row))
    if not header:
        raise InputError(f"{path} is empty")
    rows = ((number, [_cell(row.get(key)) for key in header]) for number, row in _objects(path))
    return Sheet.of(str(path), header, rows)


def _objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding) as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    if not isinstance(row := json.loads(line), dict):
                        raise ValueError("it is no object")
                    yield number, row
            except (ValueError, RecursionError) as error:
                problem = f"expected one JSON object on each line, but {error}"
                raise InputError(f"{path}, row {number}: {problem}") from None


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return "|".join(map(_cell, value))
    return "" if value is None else str(value)
