"""The section that gives clients a speed, and lets them be late or absent."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator as Checked
from pydantic import Field

from flwr_baselines.config import fields, values
from flwr_baselines.config.fields import Fraction, Positive, Rule, Text
from flwr_baselines.config.section import OptionalSection
from flwr_baselines.errors import KeyProblem, suggest

Rates = float | str | dict[str, Any]

_Rate = Annotated[float, Field(ge=1e-9, le=1e30)]
_KEYS: dict[str, dict[str, Any]] = {
    "constant": {"value": _Rate},
    "lognormal": {"median": _Rate, "sigma": Annotated[float, Field(ge=0, le=10)]},
    "csv": {"file": fields.File, "column": Text},
}


def _rates(value: Any) -> Rates:
    """Check a speed or a bandwidth: a number, a file, or a name from `_KEYS` with its keys."""
    if not isinstance(value, dict):
        if isinstance(value, int | float) or re.fullmatch(r"[-+0-9.,_eE ]+", str(value)):
            return float(values.read_as(_Rate, value))
        if str(value).lower() not in _KEYS:
            return values.path(value)
        value = {"name": value}
    name = values.Choice(list(_KEYS))(value.get("name", "csv" if "file" in value else None))
    if name == "csv" and "file" not in value:
        raise KeyProblem("file", "is missing")
    return {"name": name, **_checked({k: v for k, v in value.items() if k != "name"}, _KEYS[name])}


def _bandwidth(value: Any) -> Rates | None:
    if value is None or str(value).lower() == "none":
        return None
    if not (isinstance(value, dict) and value.keys() & {"up", "down"}):
        return _rates(value)
    stated = {way: rates for way, rates in value.items() if rates is not None}
    return _checked(stated, dict.fromkeys(("up", "down"), Annotated[Any, Checked(_rates)])) or None


def _checked(given: dict[str, Any], kinds: dict[str, Any]) -> dict[str, Any]:
    checked = {}
    for key, each in given.items():
        if key not in kinds:
            raise KeyProblem(key, f"unknown key; {suggest(key, kinds)}")
        try:
            checked[key] = values.read_as(kinds[key], each)
        except KeyProblem as problem:
            raise KeyProblem(f"{key}.{problem.key}", problem.problem) from None
        except ValueError as error:
            raise KeyProblem(key, str(error)) from None
    return checked


class SystemConfig(OptionalSection):
    speed: Annotated[Rates, Checked(_rates), Rule.PATH] = 100.0
    """How many examples a simulated client trains on per second. Give one number for all clients,
    `lognormal` to draw a speed for each client (keys `median`, default 100, and `sigma`, default
    1), or a CSV file of devices (keys `file` and `column`)."""
    bandwidth: Annotated[Rates | None, Checked(_bandwidth), Rule.PATH] = None
    """How many bytes a simulated client transfers per second, in any form that `system.speed`
    takes; `lognormal` has a default median of 1e6. The keys `up` and `down` set the two directions
    separately. By default there is no limit."""
    dropout: Fraction = 0.0
    """The probability that a sampled client never answers."""
    availability: Fraction = 1.0
    """The probability that a client is available to be sampled in a round."""
    deadline: Positive | None = None
    """The number of simulated seconds that a client has to answer. Later answers are dropped."""
    over_select: Annotated[float, Field(ge=1, le=1000)] = 1.0
    """Sample this many times `clients_per_round` clients, and use only the first
    `clients_per_round` answers that arrive."""
