"""Reads a table file of any supported format into a `Sheet`."""

import json
import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.tables.cells import Dialect, Sheet
from flwr_baselines.datasets.tables.delimited import delimited_in_pieces, read_delimited
from flwr_baselines.datasets.tables.typed import from_arrow, json_in_pieces
from flwr_baselines.datasets.tables.workbook import read_workbook
from flwr_baselines.errors import InputError
from flwr_baselines.host.resources import free_memory

MOST_BYTES = 2 * 10**9
_ROOM_NEEDED = 5
_ARFF = rb"(?i)(?:\s*+%[^\n]*+)*+\s*+@relation\s"


def require_within_limit(paths: Sequence[Path]) -> None:
    size = sum(map(_unpacked_size, paths))
    if size > (limit := min(MOST_BYTES, free_memory() // _ROOM_NEEDED)):
        raise InputError(
            f"the table {paths[0]} has {size / 1e9:,.1f} GB. The limit is {MOST_BYTES / 1e9:g} GB, "
            f"or a fifth of the free memory, which makes {limit / 1e9:,.1f} GB here"
        )


def read_sheet(path: Path, dialect: Dialect) -> Sheet:
    (sheet,) = read_in_pieces(path, dialect, None)
    return sheet


def read_in_pieces(path: Path, dialect: Dialect, rows_at_once: int | None) -> Iterator[Sheet]:
    """Yields a table in pieces. A workbook is one piece, as is any file without `rows_at_once`."""
    try:
        with path.open("rb") as file:
            start = file.read(2**16)
        if start.startswith(b"\x1f\x8b"):
            raise InputError(f"{path} is an archive; unpack it")
        if path.suffix.lower() == ".arff" or re.match(_ARFF, start):
            raise InputError(f"{path} is in Weka's format ARFF, which is not read; save it as CSV")
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            yield read_workbook(path, dialect)
        elif start.startswith(b"PAR1"):
            yield from _parquet_in_pieces(path, rows_at_once, dialect.chats)
        elif path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
            yield from json_in_pieces(path, dialect.charset, rows_at_once, dialect.chats)
        elif rows_at_once is None:
            yield read_delimited(path, dialect)
        else:
            yield from delimited_in_pieces(path, dialect, rows_at_once)
    except UnicodeError as error:
        raise InputError(f"{path} cannot be decoded ({error}); set data.charset") from None
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path} cannot be read as a table: {error}") from None


def _parquet_in_pieces(
    path: Path, rows_at_once: int | None, chats: Collection[str]
) -> Iterator[Sheet]:
    if rows_at_once is None:
        yield from_arrow(str(path), *_with_class_names(pq.read_table(path)), chats)
        return
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
        for number, batch in enumerate(file.iter_batches(rows_at_once)):
            sheet = from_arrow(str(path), *_with_class_names(pa.Table.from_batches([batch])), chats)
            sheet.rows += number * rows_at_once
            yield sheet


def _with_class_names(table: Any) -> tuple[Any, list[str]]:
    """Returns the table and its `ClassLabel` columns, which a hub Parquet file's metadata names."""
    try:
        features = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]
        named = [name for name, kind in features.items() if kind.get("_type") == "ClassLabel"]
    except (KeyError, TypeError, ValueError, AttributeError):
        return table, []
    classes = [
        name for name in named if name in table.column_names and not rules.are_before_third()
    ]
    for name in classes:  # Their numbers serve as their names. −1 marks a hidden label.
        numbers = pc.if_else(pc.less(table[name], 0), None, table[name])
        table = table.set_column(table.column_names.index(name), name, numbers)
    return table, classes


def _unpacked_size(path: Path) -> int:
    if zipfile.is_zipfile(path):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as packed:
            return sum(member.file_size for member in packed.infolist())
    try:
        facts = pq.read_metadata(path) if path.suffix.lower() == ".parquet" else None
    except (OSError, pa.ArrowException):
        facts = None  # Reading the file later reports the cause.
    if facts is None:
        return path.stat().st_size
    # Parquet stores a column of equal cells in a few bytes, so count at least 2 bytes per cell.
    stored = sum(facts.row_group(k).total_byte_size for k in range(facts.num_row_groups))
    return int(max(stored, 2 * facts.num_rows * facts.num_columns))
