"""Holds a table as it is written: each cell as text, and any column types that the file states."""

import unicodedata
from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flwr_baselines.datasets.common.account import Guess, LeftOut
from flwr_baselines.datasets.common.dataset import TRAIN
from flwr_baselines.errors import InputError

_CELLS_AT_ONCE = 200_000
_FEWEST_ROWS_AT_ONCE = 500


def column_key(name: object) -> str:
    """Normalises a column's name, so that letter case and spacing do not matter."""
    return " ".join(
        unicodedata.normalize("NFC", str(name)).strip("\ufeff\u200b").casefold().split()
    )


class Stated(Enum):
    """What a file says that a column holds. CSV says nothing."""

    NUMBER = auto()
    STRING = auto()
    CLASS = auto()
    """The names of a hub dataset's `ClassLabel`."""
    LIST = auto()
    LIST_OF_NUMBERS = auto()


@dataclass(frozen=True)
class Cells:
    """One column's cells. Each distinct text is stored once, without spaces at its ends."""

    texts: Any
    codes: NDArray[Any]
    stated: Stated | None = None

    @classmethod
    def of(cls, chunks: Sequence[Any], stated: Stated | None = None) -> "Cells":
        """Joins Arrow chunks that are already dictionary-encoded and have no nulls."""
        joined = pa.chunked_array(chunks, pa.dictionary(pa.int32(), pa.string())).combine_chunks()
        texts = pc.utf8_trim_whitespace(joined.dictionary)
        return cls(texts, joined.indices.to_numpy().astype(np.min_scalar_type(len(texts))), stated)

    @property
    def empty(self) -> NDArray[np.bool_]:
        found: NDArray[np.bool_] = np.asarray(pc.equal(self.texts, ""))[self.codes]
        return found

    def at(self, rows: NDArray[np.bool_] | slice) -> "Cells":
        return replace(self, codes=self.codes[rows])

    def text_in(self, row: int) -> str:
        return str(self.texts[int(self.codes[row])].as_py())


@dataclass
class Sheet:
    source: str
    columns: dict[str, Cells]
    """The columns, by `column_key`."""
    rows: NDArray[Any]
    """Each row's number, as a spreadsheet shows it."""
    delimiter: str | None = None
    """A text file's delimiter. It hints at whether 1.234 is a fraction or a whole number."""
    packed: dict[str, Any] = field(default_factory=dict)
    """Columns that hold whole image files."""
    unnamed: dict[int, Cells] = field(default_factory=dict)
    """Columns that have values but no name, by their number."""
    nested: list[str] = field(default_factory=list)
    """The names of columns whose cells hold records."""
    rows_read: int = 0
    """The number of rows below the header, including those that are left out."""
    left_out: list[LeftOut] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    decimal_evidence: Counter[str] | None = None
    """The result of `parsing.decimal_evidence` for this sheet, cached on first use."""

    @classmethod
    def of(
        cls,
        source: str,
        header: Sequence[str],
        rows: Iterable[tuple[int, Sequence[str]]],
        stated: Sequence[Stated | None] | None = None,
    ) -> "Sheet":
        """Builds a sheet from (number, cells) rows that are as long as the header."""
        chunks: deque[list[Any]] = deque([] for _ in header)
        numbers, rows = [np.empty(0, np.int32)], iter(rows)
        at_once = max(_CELLS_AT_ONCE // max(len(header), 1), _FEWEST_ROWS_AT_ONCE)
        while some := list(islice(rows, at_once)):
            own, cells = zip(*some, strict=True)
            numbers.append(np.array(own, np.int32))
            for pieces, column in zip(chunks, zip(*cells, strict=True), strict=True):
                pieces.append(pa.array(column, pa.string()).dictionary_encode())
        columns = [Cells.of(chunks.popleft(), kind) for kind in stated or [None] * len(header)]
        return cls.named(source, header, columns, np.concatenate(numbers))

    @classmethod
    def named(
        cls, source: str, header: Sequence[str], columns: Sequence[Cells], rows: NDArray[Any]
    ) -> "Sheet":
        sheet = cls(source, {}, rows, rows_read=len(rows))
        named = zip(map(column_key, header), columns, strict=True)
        for number, (name, cells) in enumerate(named, 1):
            if name in sheet.columns:
                raise InputError(f"{source} has two columns named {name}; rename one")
            if name and not name.startswith(("unnamed: ", "__index_level_")):
                sheet.columns[name] = cells
            elif not cells.empty.all():
                sheet.unnamed[number] = cells
                sheet.notes.append(f"Column {number} of {source} has no name, and is not used.")
        return sheet

    @cached_property
    def states_numbers(self) -> bool:
        """Whether the file types any column as numbers.

        If not, its strings may really be numbers, as in a CSV file that was converted to JSON.
        """
        return any(cells.stated is Stated.NUMBER for cells in self.columns.values())

    def leave_out(self, rows: NDArray[np.bool_], reason: str) -> None:
        if not rows.any():
            return
        self.left_out.append(LeftOut(int(rows.sum()), reason))
        kept = ~rows
        self.columns = {name: cells.at(kept) for name, cells in self.columns.items()}
        self.unnamed = {number: cells.at(kept) for number, cells in self.unnamed.items()}
        self.packed = {name: own.filter(kept) for name, own in self.packed.items()}
        self.rows = self.rows[kept]

    def count_skipped(self, rows: int, reason: str) -> None:
        """Counts rows that are in the file but never became part of the sheet."""
        if rows:
            self.rows_read += rows
            self.left_out.append(LeftOut(rows, reason))

    def place(self, rows: NDArray[np.bool_], column: str) -> str:
        """Returns the file, row and column of the first of these rows, for a message."""
        return f"{self.source}, row {self.rows[rows.argmax()]}, column {column}"


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The config's keys for how a file is written. A key that is None is detected from the file."""

    named: Collection[str] = ()
    """The columns that the config names. They identify the header row."""
    chats: Collection[str] = ()
    """The columns whose records are kept, as JSON."""
    header: int | None = None
    delimiter: str | None = None
    charset: str | None = None
    quoting: bool | None = None
    sheet: str | None = None


@dataclass(frozen=True)
class Part:
    """One file of a table."""

    sheet: Sheet
    use: int = TRAIN
    site: str | None = None
    folder: Path = Path()
    """The folder that the file's image paths are relative to."""
