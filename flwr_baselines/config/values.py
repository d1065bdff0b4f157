"""Reading config values in any usual spelling. pydantic checks them, and we word the errors."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from pydantic import ConfigDict, TypeAdapter, ValidationError

from flwr_baselines import registry
from flwr_baselines.config.yaml_reader import parse_scalar
from flwr_baselines.errors import suggest

Check = Callable[[Any], Any]

_IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*(\.\w+)*")
_STRICT = ConfigDict(strict=True, allow_inf_nan=False, arbitrary_types_allowed=True)
_LIMITS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
SCHEMA_LIMITS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
}


def is_import_path(value: Any) -> bool:
    return isinstance(value, str) and ":" in value


def read_as(annotation: Any, value: Any) -> Any:
    """Convert a value to the annotated type, trying each way to read it, such as "1" as 1.

    Raises `ValueError` if no reading has that type.
    """
    value = value.item() if getattr(value, "ndim", None) == 0 else value
    adapter = TypeAdapter(annotation, config=_STRICT)
    faults: dict[str, Any] = {}
    for reading in _readings(value, _takes_none(annotation)):
        try:
            return adapter.validate_python(reading)
        except ValidationError as error:
            faults = {fault["type"]: fault for fault in error.errors()} | faults
        if "value_error" in faults:
            raise faults["value_error"]["ctx"]["error"]
    words = faults.pop("literal_error", {}).get("ctx", {}).get("expected", "").replace("'", "")
    problem = _out_of_range(faults, adapter) or _of_another_kind(faults, value, words)
    raise ValueError(f"{problem} ({words} is allowed too)" if words and faults else problem)


def _takes_none(annotation: Any) -> bool:
    return annotation is NoneType or any(map(_takes_none, get_args(annotation)))


def _readings(value: Any, optional: bool) -> Iterator[Any]:
    word = value.strip().lower() if isinstance(value, str) else None
    yield from [None] if optional and word in ("none", "null") else [value]
    if word:
        yield (value := parse_scalar(word))
    if type(value) is float and value.is_integer():
        yield int(value)
    elif type(value) in (int, list):
        yield tuple(value) if type(value) is list else {0: False, 1: True}.get(value, value)


def _out_of_range(faults: dict[str, Any], adapter: TypeAdapter[Any]) -> str | None:
    for fault in (f for f in faults.values() if f.get("ctx", {}).keys() & _LIMITS.keys()):
        schema = adapter.json_schema()
        stated = {k: v for option in schema.get("anyOf", [schema]) for k, v in option.items()}
        # A limit that only guards against overflow is mentioned only if it was exceeded.
        told = [
            k for k, n in SCHEMA_LIMITS.items() if stated.get(n, 1e18) < 1e18 or k in fault["ctx"]
        ]
        wanted = " and ".join(f"{_LIMITS[k]} {stated[SCHEMA_LIMITS[k]]:,}" for k in told)
        return f"must be {wanted}, but is {fault['input']}"
    return None


def _of_another_kind(faults: dict[str, Any], value: Any, words: str) -> str:
    whole = "a whole number" if isinstance(value, float) else "a number"
    kinds = {"finite_number": "a finite number", "int_type": whole, "float_type": "a number"}
    other = next((f["msg"].removeprefix("Input should be ") for f in faults.values()), words)
    other = "true or false" if "bool_type" in faults else other
    kind = next((kinds[fault] for fault in kinds if fault in faults), other)
    return f"expected {kind}, but found {show(value)}{_comma_hint(value)}"


@dataclass(frozen=True)
class Choice:
    """A check that accepts one of the names, in any letter case, with or without underscores."""

    names: Collection[str]
    or_import: bool = False

    def __call__(self, value: Any) -> str:
        if self.or_import and isinstance(value, str) and value.strip().startswith(registry.HUB):
            return registry.HUB + hub_name(value.strip().removeprefix(registry.HUB))
        if self.or_import and is_import_path(value):
            if not _IMPORT_PATH.fullmatch(value.strip()) or ".py:" in value:
                raise ValueError(f"expected module:Name, without folder or .py, but found {value}")
            return str(value.strip())
        word = value.strip().lower() if isinstance(value, str) else ""
        for name in self.names:
            if re.sub(r"[-_ ]", "", word) == name.replace("_", ""):
                return name
        raise ValueError(f"{show(value)} is not known; {suggest(word, self.names)}")


def text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"expected a name, but found {show(value)}")
    return str(value).strip()


def path(value: Any) -> str:
    """Make a path absolute, so that a saved config means the same in any working directory."""
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike) or value == "":
        raise ValueError(f"expected a path, but found {show(value)}")
    spelt = os.path.expandvars(os.path.expanduser(str(value)))  # noqa: PTH111
    if "\\" in spelt and not os.path.lexists(spelt):
        spelt = spelt.replace("\\", "/")
    return str(Path(spelt).resolve())


def hub_name(value: Any) -> str:
    """A name on the Hugging Face hub; or a folder, whose path begins with . or / or ~."""
    name = text(value)
    return path(name) if name.startswith((".", "/", "~")) else name


def show(value: Any) -> str:
    """Format a value for an error message."""
    if value is None or isinstance(value, bool):
        return {None: "nothing", True: "true", False: "false"}[value]
    if isinstance(value, dict | list):
        return "a list" if isinstance(value, list) else "a section"
    return repr(value) if len(repr(value)) < 60 else f"{repr(value)[:57]}..."


def describe(value: Any) -> str:
    """Format a value for the name of a run or of a report's row."""
    if isinstance(value, dict):
        return " ".join(
            describe(v) if k == "name" else f"{k}={describe(v)}" for k, v in value.items()
        )
    if isinstance(value, list):
        return "+".join(map(describe, value))
    return show(value) if value is None or isinstance(value, bool) else str(value)


def _comma_hint(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[-+]?\d+,\d+([eE][-+]?\d+)?", value):
        return ""
    thousands = f" or {value.replace(',', '')}" * bool(re.fullmatch(r"[1-9]\d{0,2},\d{3}", value))
    return f"; write {value.replace(',', '.')}{thousands}"
