"""Finds the header and the data rows among the rows of a text file or a workbook."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.account import Guess
from flwr_baselines.datasets.tables.cells import Dialect, Sheet, column_key
from flwr_baselines.errors import InputError, suggest

Row = Sequence[str]

LOOKED_AT = 100
"""The header is among this many first rows."""
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?")


@dataclass(frozen=True)
class Header:
    row: int
    """The header's row number, from 1. 0 if the file has no header."""
    names: Row


def keys_in(row: Row) -> list[str]:
    return [key for cell in row if (key := column_key(cell))]


def usual_width(rows: Sequence[Row]) -> tuple[int, float]:
    """The commonest number of cells among rows that are not empty, and the share that has it."""
    widths = Counter(len(row) for row in rows if any(map(str.strip, row)))
    width, count = widths.most_common(1)[0] if widths else (0, 0)
    return width, count / max(widths.total(), 1)


def could_be_positions(named: Collection[str], width: int) -> bool:
    """Whether the config names its columns by numbers that could count them from 1."""
    are_numbers = all(name.isascii() and name.isdigit() and len(name) < 9 for name in named)
    return are_numbers and bool(named) and all(1 <= int(name) <= width for name in named)


def find_header(source: str, rows: Sequence[Row], dialect: Dialect) -> Header:
    """Finds the header among a file's first rows. There may be a title above it."""
    if not any(map(keys_in, rows)):
        raise InputError(f"{source} is empty")
    width, _ = usual_width(rows)
    if dialect.header:
        if dialect.header > len(rows):
            raise InputError(f"{source} has no row {dialect.header}, which data.header names")
        return Header(dialect.header, rows[dialect.header - 1])
    by_position = not rules.are_before_third() and could_be_positions(dialect.named, width)
    if dialect.header == 0 or (by_position and not _has_header(rows, width, dialect.named)):
        return Header(0, [str(number) for number in range(1, width + 1)])
    return _named_header(source, rows, dialect.named, by_position)


def _named_header(
    source: str, rows: Sequence[Row], named: Collection[str], by_position: bool
) -> Header:
    keys = [keys_in(row) for row in rows]
    widest = max(map(len, keys))
    is_wide = [len(own) >= max(widest / 2, min(widest, 2)) for own in keys]
    having = [k for k, own in enumerate(keys) if {*named} <= {*own}]
    if by_position:  # Any data row may have those numbers among its values.
        having = [k for k in having if k == is_wide.index(True)]
    if not having:
        first = keys[is_wide.index(True)]
        lacking = next(name for name in named if name not in first)
        hint = suggest(lacking, first[:30])
        if any(map(_NUMBER.fullmatch, " ".join(first).split())):
            hint += ". If the file has no header, name columns by their number, from 1"
        raise InputError(f"{source} has no column {lacking}; {hint}")
    chosen = max(having, key=lambda k: (len(keys[k]), -k))
    # A header lacks a name for pandas' index, so a record below it may have more cells.
    if not rules.are_before_third():
        chosen = next(k for k in having if k == chosen or (is_wide[k] and not rows[k][0].strip()))
    return Header(chosen + 1, rows[chosen])


def _has_header(rows: Sequence[Row], width: int, named: Collection[str]) -> bool:
    first, *below = ([*map(column_key, row)] for row in rows if len(row) == width and keys_in(row))
    names = [name for name in first if name]
    if names in ([str(k) for k in range(start, start + len(names))] for start in (0, 1)):
        return True
    for place, name in enumerate(first):
        are_numbers = [bool(_NUMBER.fullmatch(row[place])) for row in below if row[place]]
        is_word = re.search(r"[^\W\d]", name) and name not in ("na", "nan", "null", "n/a")
        if is_word and not _NUMBER.fullmatch(name) and are_numbers and all(are_numbers):
            return True
    return {*filter(_NUMBER.fullmatch, names)} == {*named} and len(named) < len(names)


def sheet_below(
    source: str,
    header: Header,
    rows: Iterable[Row],
    dialect: Dialect,
    delimiter: str | None,
    passed: int = 0,
) -> Sheet:
    """Builds a sheet from `rows`, which are the rows below the header after the first `passed`."""
    width, short, skipped = len(header.names), list[int](), Counter[str]()

    def records() -> Iterator[tuple[int, Row]]:
        for number, row in enumerate(rows, header.row + passed + 1):
            if len(row) != width:
                if not re.sub(r"[\s\x1a]", "", "".join(row)):
                    skipped["empty"] += 1
                    continue
                if "".join(row[width:]).strip():
                    others = "the header" if header.row else "most rows"
                    raise InputError(
                        f"{source}, row {number}: has {len(row)} cells, and {others} {width}; "
                        f"a cell that holds a {delimiter!r} needs quotation marks"
                    )
                if len(row) < width and header.names[len(row)].strip():
                    short.append(number)
                row = [*row, *[""] * width][:width]
            if header.row and row == header.names:
                skipped["the header again"] += 1
            else:
                yield number, row

    sheet = Sheet.of(source, header.names, records())
    sheet.delimiter = delimiter
    for reason, count in skipped.items():
        sheet.count_skipped(count, reason)
    if dialect.header is None:
        found = f"Row {header.row} of {source} is the header"
        none = f"{source} has no header, and its columns are counted from 1"
        sheet.guesses.append(Guess(found if header.row else none, "data.header"))
    if short:
        sheet.notes.append(
            f"{len(short):,} rows of {source}, such as row {short[0]}, end before the header does; "
            "their last cells count as missing."
        )
    return sheet
