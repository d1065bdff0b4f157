"""Records what was read: each file, row and column is either used, or left out with a reason."""

from dataclasses import dataclass, field
from typing import Any

LEFT_OUT = "left out"


@dataclass(frozen=True)
class FileEntry:
    path: str
    role: str
    """train, val, test or `LEFT_OUT`."""
    rows: int = 0
    site: str | None = None
    reason: str | None = None


@dataclass(frozen=True)
class ColumnEntry:
    name: str
    role: str
    """input, target, owner, skew or `LEFT_OUT`."""
    kind: str | None = None
    reason: str | None = None


@dataclass(frozen=True)
class LeftOut:
    rows: int
    reason: str


@dataclass(frozen=True)
class Guess:
    """An assumption that a reader made, because the data does not say."""

    text: str
    key: str
    """The config key that overrides the guess."""


@dataclass
class Account:
    """A reader's record of its work. The rows read equal those used plus those left out."""

    files: list[FileEntry] = field(default_factory=list)
    columns: list[ColumnEntry] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    rows_used: int | None = None
    """The number of rows used, or None if each row is one example."""
    first_texts: list[dict[str, Any]] = field(default_factory=list)
    """The first training examples of a text, decoded again from their tokens."""
