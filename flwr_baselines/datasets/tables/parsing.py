"""Cells as numbers or as names. Files of one table may differ in how they write a number."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.tables.cells import Sheet
from flwr_baselines.errors import InputError

_MISSING = ("", "na", "n/a", "#n/a", "<na>", "?", "nan", "null")
# Among names, these could be one.
_MISSING_NUMBER = pa.array([*_MISSING, "none", "-", "–", "—", ".", "--"])
_TRUTHS = {"true": "1", "false": "0"}
_LOOKED_AT = 1000


def as_text(sheets: Sequence[Sheet], name: str) -> Column:
    return _named(
        sheets, name, lambda text: unicodedata.normalize("NFC", text.replace("\r\n", "\n"))
    )


def as_owners(sheets: Sequence[Sheet], name: str) -> Column:
    """NA may be North America."""
    return _named(sheets, name, _tidy)


def as_names(sheets: Sequence[Sheet], name: str, any_case: bool = False) -> Column:
    def tidy(text: str) -> str:
        name = "" if text.lower() in _MISSING else _tidy(text)
        return name.casefold() if any_case or name.lower() in _TRUTHS else name

    return _named(sheets, name, tidy)


def as_numbers(sheets: Sequence[Sheet], name: str, decimal: str | None) -> Column | None:
    """None if most of its cells are no numbers. A few such cells are a fault."""
    parsed = [_numbers(sheet, name, decimal) for sheet in sheets]
    codes = [sheet.columns[name].codes for sheet in sheets]
    bad = [others[own] for (_, others), own in zip(parsed, codes, strict=True)]
    column = joined([numbers for numbers, _ in parsed], codes)
    if (faults := sum(int(rows.sum()) for rows in bad)) > (~column.lacks).sum():
        return None
    for sheet, rows in zip(sheets, bad, strict=True):
        if rows.any():
            cells = sheet.columns[name]
            text = cells.texts[int(cells.codes[rows.argmax()])].as_py()
            raise InputError(
                f"{sheet.place(rows, name)}: {text[:40]!r} is no number, as most of that column "
                f"are ({faults:,} are not); mend it, or name the column in data.categorical"
            )
    return column


def _tidy(text: str) -> str:
    """A column of whole numbers with a gap in it is saved as 1.0, 2.0."""
    name = " ".join(unicodedata.normalize("NFC", text).split())
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", name)


def _named(sheets: Sequence[Sheet], name: str, tidy: Callable[[str], str]) -> Column:
    each = [sheet.columns[name] for sheet in sheets]
    values = [np.array([*map(tidy, cells.texts.to_pylist())], object) for cells in each]
    return joined(values, [cells.codes for cells in each])


def joined(values: list[NDArray[Any]], codes: list[NDArray[Any]]) -> Column:
    if len(values) == 1:
        return Column(values[0], codes[0])
    starts = np.cumsum([0, *map(len, values)])
    kind = np.min_scalar_type(starts[-1])
    shifted = [
        own.astype(kind) + kind.type(start) for own, start in zip(codes, starts, strict=False)
    ]
    return Column(np.concatenate(values), np.concatenate(shifted))


def _numbers(
    sheet: Sheet, name: str, decimal: str | None
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """For each distinct text: its number, and whether it is neither that nor missing."""
    texts = sheet.columns[name].texts
    missing = pc.is_in(pc.ascii_lower(texts), _MISSING_NUMBER)
    texts, mark = pc.if_else(missing, None, texts), decimal or _decimal_mark(sheet, name)
    try:
        numbers = _floats(texts) if mark == "." else _parsed(texts, mark)
    except pa.ArrowInvalid:
        numbers = _parsed(texts, mark)
    sound = np.isfinite(numbers) & (np.abs(numbers) < 1e150)
    return np.where(sound, numbers, np.nan), ~sound & ~np.asarray(missing)


def _floats(texts: Any) -> NDArray[np.float64]:
    numbers: NDArray[np.float64] = texts.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return numbers


def _parsed(texts: Any, mark: str) -> NDArray[np.float64]:
    """With signs, groups of thousands, currencies and percentages. NaN for what is no number."""
    point, group = (r"\.", ",") if mark == "." else (",", r"\.")
    for pattern, plain in (
        (r'^[=\']|["$€£¥]|[ \x{a0}\x{202f}]?%$', ""),
        (r"^\((.*)\)$|^−(.*)", r"-\1\2"),
    ):
        if pc.any(pc.match_substring_regex(texts, pattern)).as_py():
            percent = np.asarray(pc.ends_with(texts, "%").fill_null(False))
            texts = pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, pattern, plain))
            return _parsed(texts, mark) / np.where(percent, 100, 1)
    groups = rf"[{group} '’\x{{a0}}\x{{202f}}]"
    whole = rf"[1-9]\d{{0,2}}({groups}\d{{3}})+|\d+"
    form = rf"^[-+]?(({whole})({point}\d*)?|{point}\d+)([eE][-+]?\d+)?$"
    texts = pc.if_else(pc.match_substring_regex(texts, form), texts, None)
    texts = pc.replace_substring_regex(texts, rf"{groups}|^\+", "")
    return _floats(pc.replace_substring(texts, ",", "."))


def _evidence(sheet: Sheet, name: str) -> tuple[Counter[str], str | None]:
    """How many cells only one decimal mark explains; and one that the two read differently."""
    texts = sheet.columns[name].texts[:_LOOKED_AT]
    point, comma = (_parsed(texts, mark) for mark in ".,")
    by_point, by_comma = np.isfinite(point), np.isfinite(comma)
    if 2 * (by_point | by_comma).sum() < len(texts):
        return Counter(), None
    only = Counter({".": int((by_point & ~by_comma).sum()), ",": int((by_comma & ~by_point).sum())})
    torn = by_point & by_comma & (point != comma)
    return +only, texts[int(torn.argmax())].as_py() if torn.any() else None


def _decimal_mark(sheet: Sheet, name: str) -> str:
    """By the column's own cells; or else by those of the other columns."""
    only, torn = _evidence(sheet, name)
    if only or torn is None:
        return only.most_common(1)[0][0] if only else "."
    elsewhere = sum((_evidence(sheet, other)[0] for other in sheet.columns), Counter())
    if len(elsewhere) == 1:
        return next(iter(elsewhere))
    if sheet.decimal and "," not in torn:
        return sheet.decimal
    cells = sheet.columns[name]
    rows = np.asarray(pc.equal(cells.texts, torn))[cells.codes]
    raise InputError(
        f"{sheet.place(rows, name)}: {torn} could be a fraction or a whole number; "
        "set data.decimal to point or comma"
    )
