"""Reads CSV and TSV files, as spreadsheets and scripts save them, using Python's `csv`."""

import csv
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from json import detect_encoding
from pathlib import Path

from bs4 import UnicodeDammit

from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.account import Guess
from flwr_baselines.datasets.tables import grid
from flwr_baselines.datasets.tables.cells import Dialect, Sheet
from flwr_baselines.datasets.tables.grid import Header, Row
from flwr_baselines.errors import InputError

DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "bar": "|", "space": " "}
_NAMES = {delimiter: name for name, delimiter in DELIMITERS.items()}
_BLOCK_BYTES = 2**22


@dataclass(frozen=True)
class _File:
    path: Path
    encoding: str
    delimiter: str = ","
    quoting: bool = True

    @contextmanager
    def rows(self, strict: bool = False) -> Iterator[Iterator[list[str]]]:
        limit = csv.field_size_limit(2**31 - 1)
        errors = "replace" if rules.are_before_third() else "strict"
        try:
            with self.path.open(encoding=self.encoding, errors=errors) as file:
                if file.read(1) != "\ufeff":
                    file.seek(0)
                # Columns that are lined up by spaces have some at either end, and maybe a tab.
                lines = (" ".join(line.split()) for line in file) if self.delimiter == " " else file
                yield csv.reader(
                    lines,
                    delimiter=self.delimiter,
                    quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
                    skipinitialspace=True,
                    strict=strict,
                )
        finally:
            csv.field_size_limit(limit)

    def first_rows(self, count: int = grid.LOOKED_AT) -> list[Row]:
        found: list[Row] = []
        with self.rows() as rows, suppress(csv.Error):
            found.extend(islice(rows, count))
        return found


def read_delimited(path: Path, dialect: Dialect) -> Sheet:
    file, header = _as_written(
        path, dialect.charset or _encoding_of(path, path.read_bytes()), dialect
    )
    delimiter = file.delimiter
    try:
        sheet = _read(file, header, dialect)
    except InputError:
        if not (dialect.quoting is None and delimiter == "\t"):
            raise
        # Many TSV files have no quoting, and a text in them may begin with a quotation mark.
        sheet = _read(file := replace(file, quoting=False), header, dialect)
    marks = "enclose cells" if file.quoting else "are part of the text"
    for stated, key, text in (
        (dialect.charset, "charset", f"{path} is encoded as {file.encoding}"),
        (dialect.delimiter, "delimiter", f"The delimiter of {path} is a {_NAMES[delimiter]}"),
        (dialect.quoting, "quoting", f"In {path}, quotation marks {marks}"),
    ):
        if stated is None:
            sheet.guesses.append(Guess(text, f"data.{key}"))
    return sheet


def delimited_in_pieces(path: Path, dialect: Dialect, rows_at_once: int) -> Iterator[Sheet]:
    """Like `read_delimited`, but in pieces, and the encoding is detected from the file's start."""
    file, header = _as_written(path, dialect.charset or _encoding_of(path, _start(path)), dialect)
    if dialect.quoting is None and file.delimiter == "\t":
        try:
            deque(_pieces(file, header, dialect, rows_at_once), maxlen=0)
        except InputError:
            file = replace(file, quoting=False)
    return _pieces(file, header, dialect, rows_at_once)


def _start(path: Path) -> bytes:
    """Returns the first block of the file, extended so that it does not end inside a character."""
    with path.open("rb") as file:
        raw = file.read(_BLOCK_BYTES)
        while raw[-1:] >= b"\x80" and len(raw) < 2 * _BLOCK_BYTES and (more := file.read(4)):
            raw += more
    return raw


def _as_written(path: Path, encoding: str, dialect: Dialect) -> tuple[_File, Header]:
    file = _File(path, encoding, quoting=dialect.quoting is not False)
    delimiter = DELIMITERS[dialect.delimiter] if dialect.delimiter else _delimiter_of(file, dialect)
    file = replace(file, delimiter=delimiter)
    first_rows = file.first_rows(max(grid.LOOKED_AT, dialect.header or 0))
    header = grid.find_header(str(path), first_rows, dialect)
    if dialect.quoting is None and _quotation_marks_are_text(file, header):
        file = replace(file, quoting=False)
    return file, header


def _has_quotation_marks(path: Path) -> bool:
    with path.open("rb") as file:
        return any(b'"' in block for block in iter(partial(file.read, _BLOCK_BYTES), b""))


def _encoding_of(path: Path, raw: bytes) -> str:
    found = UnicodeDammit(raw, user_encodings=[detect_encoding(raw), "cp1252"]).original_encoding
    if found and not found.lower().startswith("utf") and not rules.are_before_third():
        _require_one_encoding(path, raw)
    return found or "utf-8"


def _require_one_encoding(path: Path, raw: bytes) -> None:
    """Refuses a file that mixes UTF-8 with another encoding, which would garble some letters."""
    first_rows: dict[bool, int] = {}
    for number, line in enumerate(raw.splitlines(), 1):
        if not line.isascii():
            first_rows.setdefault(line.decode(errors="ignore").encode() == line, number)
    if len(first_rows) == 2:
        raise InputError(
            f"{path}, row {first_rows[False]}: is not UTF-8, as row {first_rows[True]} is; "
            "save the whole file as UTF-8, or name its encoding in data.charset"
        )


def _delimiter_of(file: _File, dialect: Dialect) -> str:
    """Detects the delimiter.

    It prefers the delimiter under which some row has the config's columns. If the config names
    columns by number, it prefers the delimiter that gives the most even rows.
    """
    tried = "\t;|, " if not rules.are_before_third() else "\t;|,"
    rows = {each: replace(file, delimiter=each).first_rows() for each in tried}
    widths = {each: grid.usual_width(own) for each, own in rows.items()}
    by_position = [
        each
        for each, (width, _) in widths.items()
        if width > 1 and (dialect.header == 0 or grid.could_be_positions(dialect.named, width))
    ]
    if by_position and not rules.are_before_third():
        return max(by_position, key=lambda each: round(widths[each][1], 1))

    def rank(delimiter: str) -> tuple[bool, bool, int, int, bool]:
        is_tsv = delimiter == "\t" and file.path.suffix == ".tsv"
        best = (False, False, 0, 0, is_tsv)
        for number, keys in enumerate(map(grid.keys_in, rows[delimiter])):
            has_named = {*dialect.named} <= {*keys}
            # Prose is full of commas, so a row of it may have more cells than the header.
            has_chat_column = not {*dialect.chats}.isdisjoint(keys)
            best = max(best, (has_named, has_chat_column, len(keys), -number, is_tsv))
        return best

    return max(",;\t|", key=rank)


def _quotation_marks_are_text(file: _File, header: Header) -> bool:
    """Whether quotation marks are part of the text, rather than enclosing cells.

    If they were misread as quoting, a text that begins with a mark would swallow all rows up to the
    next mark.
    """
    width = len(header.names)
    if rules.are_before_third() or width < 2 or not _has_quotation_marks(file.path):
        return False
    swallows = has_bare_mark = False
    with replace(file, quoting=False).rows() as rows:
        for number, row in enumerate(islice(rows, header.row, None), header.row + 1):
            if len(row) != width and "".join(row).strip():
                return False
            for cell in (cell.strip() for cell in row if '"' in cell):
                has_bare_mark |= not cell.startswith('"')
                if cell.startswith('"') and cell.count('"') % 2 and not swallows:
                    swallows, first = True, number
    if file.delimiter == "\t":  # A program that quotes would have enclosed any cell with a mark.
        return swallows or has_bare_mark
    if swallows and has_bare_mark:
        raise InputError(
            f"{file.path}, row {first}: a quotation mark may begin a cell that spans rows, or be "
            "part of the text; set data.quoting to true or false"
        )
    return False


def _read(file: _File, header: Header, dialect: Dialect) -> Sheet:
    with closing(_rows_below(file, header)) as rows:
        return grid.sheet_below(str(file.path), header, rows, dialect, file.delimiter)


def _pieces(file: _File, header: Header, dialect: Dialect, size: int) -> Iterator[Sheet]:
    passed = 0
    with closing(_rows_below(file, header)) as rows:
        while (some := list(islice(rows, size))) or not passed:
            yield grid.sheet_below(str(file.path), header, some, dialect, file.delimiter, passed)
            passed += size


def _rows_below(file: _File, header: Header) -> Generator[Row, None, None]:
    with file.rows(strict=True) as rows:
        for _ in range(header.row):
            with suppress(csv.Error):  # A title may have any quotation marks.
                next(rows)
        number = header.row
        try:
            for row in rows:
                number += 1
                yield row
        except csv.Error as error:
            problem = f"its quotation marks do not match ({error})"
            raise InputError(f"{file.path}, row {number + 1}: {problem}") from None
