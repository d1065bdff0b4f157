"""The kinds of value that config keys have, and the rules that a key may carry."""

import re
from collections.abc import Collection
from enum import Flag, auto
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator as Checked
from pydantic import Field

from flwr_baselines.config import catalogue, values
from flwr_baselines.config.values import Choice, read_as
from flwr_baselines.errors import KeyProblem, suggest


class Rule(Flag):
    NONE = 0
    MAY_CHANGE = auto()
    """The key may be changed when a run is resumed."""
    SITES_AGREE = auto()
    """The server and its sites must have the same value."""
    SPEED_ONLY = auto()
    """The key affects speed, and changes at most the last bits of the results."""
    INCIDENTAL = auto()
    """The key says where a run is made or how it is recorded, not what is computed."""
    PATH = auto()
    """The key names a file. Only its content is compared, as paths differ between machines."""


Auto = Annotated[Literal["auto"], Checked(lambda value: str(value).strip().lower())]
Named = str | dict[str, Any]

Whole = Annotated[int, Field(ge=0, le=2**63 - 1)]
Count = Annotated[int, Field(ge=1, le=2**63 - 1)]
Positive = Annotated[float, Field(gt=0, le=1e30)]
NonNegative = Annotated[float, Field(ge=0, le=1e30)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
Seconds = Annotated[float, Field(ge=0, le=10**7)]
Text = Annotated[str, Checked(values.text)]
File = Annotated[str, Checked(values.path)]


def one_of(*names: str, or_import: bool = False) -> Checked:
    return Checked(Choice(names, or_import))


def named(kind: str, names: Collection[str]) -> values.Check:
    """Make a check that accepts a name, or a section with `name` and that choice's own keys."""
    check_name = Choice(names, or_import=True)

    def check(value: Any) -> Any:
        if not isinstance(value, dict):
            return check_name(value)
        if "name" not in value:
            raise ValueError(f"needs a name; choose from {', '.join(names)}")
        given = {**value, "name": check_name(value["name"])}
        for key, schema in catalogue.PARTS.get(kind, {}).get(given["name"], {}).items():
            try:
                given |= {key: catalogue.read(schema, given[key])} if key in given else {}
            except ValueError as error:
                raise KeyProblem(key, str(error)) from None
        return given

    return check


def part_of(kind: str) -> Checked:
    check = named(kind, catalogue.PARTS[kind])
    return Checked(lambda value: None if value is None else check(value))


def augmentation(value: Any) -> Any:
    try:
        return False if str(value).lower() == "none" else read_as(bool, value)
    except ValueError:
        return named("augment", catalogue.PARTS["augment"])(value)


def list_of(item: Any, least: int = 0) -> Checked:
    """Make a check for a list of `item`, which also accepts a single value as a list of one."""

    def check_each(value: Any) -> list[Any]:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        if len(items) < least:
            raise ValueError("is an empty list")
        return [read_as(item, each) for each in items]

    return Checked(check_each)


def share_or_file(value: Any) -> float | str | None:
    if value is None or str(value).lower() in ("none", "null"):
        return None
    if isinstance(value, int | float) or re.fullmatch(r"[-+0-9.,]+%?", str(value)):
        return float(read_as(Fraction, value))
    return values.path(value)


def share_or_sites(value: Any) -> float | list[str] | None:
    """Read a fraction as a share of the clients, and anything else as a list of client names."""
    if isinstance(value, str) and re.fullmatch(r"0?[.,][0-9]+", value):
        value = read_as(Fraction, value)
    if isinstance(value, float):
        return float(read_as(BelowOne, value)) or None
    return column_names(value) or None


def label_or_none(value: Any) -> int | str | None:
    if value is None:
        return None
    return "none" if value is False or str(value).lower() == "none" else int(read_as(int, value))


def header_row(value: Any) -> int | None:
    """Read the number of a table's header row. 0 stands for a file without a header."""
    if value is None or isinstance(value, bool) or str(value).lower() in ("none", "false"):
        return None if value is None else int(value is True)
    return int(read_as(Annotated[int, Field(ge=0, le=10**6)], value))


def text_encoding(value: Any) -> str | None:
    try:
        "".encode(name := "utf-8" if value is None else values.text(value))
    except LookupError:
        raise ValueError(f"there is no encoding {value}; try utf-8, cp1252 or shift_jis") from None
    return None if value is None else name


def files_by_split(value: Any) -> dict[str, list[str] | None] | None:
    splits = ("train", "val", "test", "ignore")
    if value is not None and not isinstance(value, dict):
        raise ValueError("expected the files of each split, as in {test: final.csv}")
    for key in (key for key in value or () if key not in splits):
        raise KeyProblem(key, f"unknown key; {suggest(str(key), splits)}")
    return value and {split: column_names(names or []) for split, names in value.items()}


def tokenizer(value: Any) -> str | None:
    return None if value is None else values.hub_name(values.text(value).removeprefix("hf:"))


def column_names(value: Any) -> list[str] | None:
    listed = value if isinstance(value, list | tuple) else [value]
    return None if value is None else [values.text(name) for name in listed]


def lora(value: Any) -> dict[str, Any] | None:
    """Check `model.lora`. A bare number is the rank, and a bare list gives the clients' ranks."""
    if value is None or value is False or str(value).lower() == "none":
        return None
    given = value if isinstance(value, dict) else {} if value is True else {"rank": value}
    layers = Annotated[list[str], list_of(Text, 1)]
    rank: Any = Annotated[int, Field(ge=1, le=4096)]
    are_several = isinstance(given.get("rank"), list | tuple)
    kinds = {
        "rank": Annotated[list[int], list_of(rank, 1)] if are_several else rank,
        "alpha": Positive,
        "dropout": BelowOne,
        "layers": layers,
    }
    checked = {"rank": 8}
    for key, each in given.items():
        if key not in kinds:
            raise KeyProblem(key, f"unknown key; {suggest(key, kinds)}")
        try:
            checked[key] = read_as(kinds[key], each)
        except ValueError as error:
            raise KeyProblem(key, str(error)) from None
    return checked


def device_name(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"cuda:[0-9]{1,2}", value.lower()):
        return f"cuda:{int(value[5:])}"
    return Choice(["auto", "cpu", "cuda"])(value)


def cluster_address(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"auto|\S+:[0-9]{1,5}", value):
        raise ValueError(f"expected HOST:PORT or auto, but found {values.show(value)}")
    return value
