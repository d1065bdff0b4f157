"""Parses cells as numbers or as names. Files of one table may write numbers differently."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.account import Guess
from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.tables.cells import Sheet, Stated
from flwr_baselines.datasets.text.tokens import tidy_text
from flwr_baselines.errors import InputError

_MISSING = ("", "na", "n/a", "#n/a", "<na>", "?", "nan", "null")
# These also mark a missing number. In a column of names, they could be real names.
_MISSING_NUMBER = pa.array([*_MISSING, "none", "-", "–", "—", ".", "--"])
_FURTHER_MISSING = pa.array(["n.a.", "n.a", "n.d.", "n/d", "n.v.", "k.a.", "..", "...", "missing"])
_TRUTHS = {"true": "1", "false": "0"}
_LOOKED_AT = 1000
_MANY_NUMBERS, _FEW_WORDS = 20, 5


def as_text(sheets: Sequence[Sheet], name: str) -> Column:
    return _named(sheets, name, tidy_text)


def as_owners(sheets: Sequence[Sheet], name: str) -> Column:
    """Reads a column of owners. NA does not count as missing, since it may be North America."""
    return _named(sheets, name, _tidy)


def as_stated_names(sheets: Sequence[Sheet], name: str) -> Column:
    """Reads a column that its file types as strings. No cell counts as a number or as missing."""
    return _named(sheets, name, _spaced)


def as_label_lists(sheets: Sequence[Sheet], name: str) -> Column:
    """Reads a column of label lists, in which a comma separates labels and is no decimal mark."""

    def tidy(text: str) -> str:
        return "" if text.lower() in _MISSING else _spaced(text) if "," in text else _tidy(text)

    return as_names(sheets, name) if rules.are_before_third() else _named(sheets, name, tidy)


def as_names(sheets: Sequence[Sheet], name: str, any_case: bool = False) -> Column:
    def tidy(text: str) -> str:
        name = "" if text.lower() in _MISSING else _tidy(text)
        return name.casefold() if any_case or name.lower() in _TRUTHS else name

    return _named(sheets, name, tidy)


def as_numbers(sheets: Sequence[Sheet], name: str, decimal: str | None) -> Column | None:
    """Reads a column as numbers, or returns None if most of its cells are not numbers.

    If only a few cells are not numbers, it raises `InputError`.
    """
    parsed = [numbers_in(sheet, name, decimal) for sheet in sheets]
    codes = [sheet.columns[name].codes for sheet in sheets]
    bad = [others[own] for (_, others), own in zip(parsed, codes, strict=True)]
    column = joined([numbers for numbers, _ in parsed], codes)
    faults = sum(int(rows.sum()) for rows in bad)
    share = "most of that column are"
    if faults > (~column.lacks).sum():
        # A few distinct words among many different numbers probably mark missing values.
        words = max(int(others.sum()) for _, others in parsed)
        few_numbers = len(column.present()) <= _MANY_NUMBERS
        if rules.are_before_third() or words > _FEW_WORDS or few_numbers:
            return None
        share = "many cells of that column are"
    for sheet, rows in zip(sheets, bad, strict=True):
        if rows.any():
            text = sheet.columns[name].text_in(int(rows.argmax()))
            raise InputError(
                f"{sheet.place(rows, name)}: {text[:40]!r} is no number, as {share} "
                f"({faults:,} are not); mend it, or name the column in data.categorical"
            )
    return column


def _tidy(text: str) -> str:
    """Tidies spaces and turns 1.0 into 1, as whole numbers are saved so if a column has a gap."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", _spaced(text))


def _spaced(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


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


def numbers_in(
    sheet: Sheet, name: str, decimal: str | None
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Returns each distinct text's number, and whether the text is neither a number nor missing."""
    texts = sheet.columns[name].texts
    missing = pc.is_in(pc.ascii_lower(texts), _MISSING_NUMBER)
    if not rules.are_before_third():
        missing = pc.or_(missing, pc.is_in(pc.ascii_lower(texts), _FURTHER_MISSING))
    if sheet.columns[name].stated is Stated.NUMBER:
        decimal = "."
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
    """Parses numbers with signs, thousands separators, currencies or %. Other text gives NaN."""
    point, group = (r"\.", ",") if mark == "." else (",", r"\.")
    currency = "[$€£¥]" if rules.are_before_third() else r"\p{Sc}"
    for pattern, plain in (
        (currency + r'|^[=\']|"|[ \x{a0}\x{202f}]?%$', ""),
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
    """Counts the cells that parse under only one decimal mark, and finds an ambiguous cell."""
    texts = sheet.columns[name].texts[:_LOOKED_AT]
    point, comma = (_parsed(texts, mark) for mark in ".,")
    by_point, by_comma = np.isfinite(point), np.isfinite(comma)
    if 2 * (by_point | by_comma).sum() < len(texts):
        return Counter(), None
    only = Counter({".": int((by_point & ~by_comma).sum()), ",": int((by_comma & ~by_point).sum())})
    torn = by_point & by_comma & (point != comma)
    return +only, texts[int(torn.argmax())].as_py() if torn.any() else None


def decimal_evidence(sheet: Sheet) -> Counter[str]:
    """Counts, for each decimal mark, the cells in all columns that parse only under that mark."""
    return sum((_evidence(sheet, name)[0] for name in sheet.columns), Counter())


def _decimal_mark(sheet: Sheet, name: str) -> str:
    """Detects the decimal mark from the column's cells, else other columns, else the delimiter."""
    only, torn = _evidence(sheet, name)
    if only or torn is None:
        return only.most_common(1)[0][0] if only else "."
    if sheet.decimal_evidence is None:
        sheet.decimal_evidence = decimal_evidence(sheet)
    if len(sheet.decimal_evidence) == 1:
        mark = next(iter(sheet.decimal_evidence))
    elif "," not in torn and _points_are_decimal(sheet, name):
        mark = "."
    else:
        cells = sheet.columns[name]
        rows = np.asarray(pc.equal(cells.texts, torn))[cells.codes]
        raise InputError(
            f"{sheet.place(rows, name)}: {torn} could be a fraction or a whole number; "
            "set data.decimal to point or comma"
        )
    if not sheet.guesses or sheet.guesses[-1].key != "data.decimal":
        meaning = "a fraction" if mark in torn else "a whole number"
        sheet.guesses.append(Guess(f"In {sheet.source}, {torn} is {meaning}", "data.decimal"))
    return mark


def _points_are_decimal(sheet: Sheet, name: str) -> bool:
    """Whether a point is the decimal mark, judging by the delimiter.

    It is if commas separate the cells. With other delimiters, 1.445 beside 680 may mean 1445.
    """
    if sheet.delimiter not in ("\t", "|") or rules.are_before_third():
        return sheet.delimiter != ";"
    are_whole = pc.match_substring_regex(sheet.columns[name].texts, r"^[^.]*[1-9][^.]*$")
    return not pc.any(are_whole).as_py()
