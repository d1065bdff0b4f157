"""Checks for single config values. Each accepts a value's usual spellings or says what it wants."""

import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr_baselines.config.yaml_reader import parse_scalar
from flwr_baselines.errors import suggest

Check = Callable[[Any], Any]

_IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*(\.\w+)*")


def is_import_path(value: Any) -> bool:
    return isinstance(value, str) and ":" in value


def number(
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
) -> Check:
    limits = {"at least": least, "above": above, "at most": most, "below": below}
    wanted = " and ".join(
        f"{words} {limit:,}" for words, limit in limits.items() if limit is not None
    )

    def check(value: Any) -> float:
        found = parse_scalar(value.strip()) if isinstance(value, str) else value
        if hasattr(found, "item") and getattr(found, "ndim", None) == 0:
            found = found.item()
        if isinstance(found, bool) or not isinstance(found, int | float):
            raise ValueError(f"expected a number, but found {show(value)}{_comma_hint(value)}")
        if isinstance(found, float) and not math.isfinite(found):
            raise ValueError(f"expected a finite number, but found {show(value)}")
        if (
            (least is not None and found < least)
            or (above is not None and found <= above)
            or (most is not None and found > most)
            or (below is not None and found >= below)
        ):
            raise ValueError(f"must be {wanted}, but is {found}")
        return found

    return check


def whole(least: int, most: int = 2**63 - 1) -> Check:
    def check(value: Any) -> int:
        found = number(most=most)(number(least=least)(value))
        if found != int(found):
            raise ValueError(f"expected a whole number, but found {found}")
        return int(found)

    return check


def switch(value: Any) -> bool:
    found = parse_scalar(value.strip()) if isinstance(value, str) else value
    if not isinstance(found, int) or found not in (0, 1):
        raise ValueError(f"expected true or false, but found {show(value)}")
    return bool(found)


@dataclass(frozen=True)
class Choice:
    """One of the names, in any letter case and with or without its underscores."""

    names: list[str]
    or_import: bool

    def __call__(self, value: Any) -> str:
        if self.or_import and is_import_path(value):
            if not _IMPORT_PATH.fullmatch(value.strip()) or ".py:" in value:
                raise ValueError(f"expected module:Name, without folder or .py, but found {value}")
            return str(value.strip())
        word = value.strip().lower() if isinstance(value, str) else ""
        for name in self.names:
            if re.sub(r"[-_ ]", "", word) == name.replace("_", ""):
                return name
        raise ValueError(f"{show(value)} is not known; {suggest(word, self.names)}")


def choice(names: Iterable[str], *, or_import: bool = False) -> Check:
    return Choice(list(names), or_import)


def text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"expected a name, but found {show(value)}")
    return str(value).strip()


def path(value: Any) -> str:
    """Made absolute, so that a saved config means the same from any working directory."""
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike) or value == "":
        raise ValueError(f"expected a path, but found {show(value)}")
    spelt = os.path.expandvars(os.path.expanduser(str(value)))  # noqa: PTH111
    if "\\" in spelt and not os.path.lexists(spelt):
        spelt = spelt.replace("\\", "/")
    return str(Path(spelt).resolve())


def optional(check: Check) -> Check:
    def check_unless_null(value: Any) -> Any:
        absent = value is None or (isinstance(value, str) and value.lower() in ("none", "null"))
        return None if absent else check(value)

    return check_unless_null


def auto_or(check: Check) -> Check:
    def check_unless_auto(value: Any) -> Any:
        if isinstance(value, str) and value.strip().lower() == "auto":
            return "auto"
        try:
            return check(value)
        except ValueError as error:
            raise ValueError(f"{error} (auto is allowed too)") from None

    return check_unless_auto


def show(value: Any) -> str:
    """A value as a message quotes it."""
    if value is None or isinstance(value, bool):
        return {None: "nothing", True: "true", False: "false"}[value]
    if isinstance(value, dict | list):
        return "a list" if isinstance(value, list) else "a section"
    return repr(value) if len(repr(value)) < 60 else f"{repr(value)[:57]}..."


def _comma_hint(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", value):
        return ""
    thousands = re.fullmatch(r"[1-9]\d{0,2},\d{3}", value)
    return f"; write {value.replace(',', '.')}" + (
        f" or {value.replace(',', '')}" if thousands else ""
    )
