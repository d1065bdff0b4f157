"""The kinds of value that config keys have, each with its check."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator as Checked

from flwr_baselines import registry
from flwr_baselines.config import values
from flwr_baselines.config.values import auto_or, choice, number, optional, switch, whole
from flwr_baselines.errors import KeyProblem

Auto = Literal["auto"]
Spec = str | dict[str, Any]

positive = number(above=0, most=1e30)
_non_negative = number(least=0, most=1e30)
_below_one = number(least=0, below=1)
share = number(least=0, most=1)

Count = Annotated[int, Checked(whole(1))]
OptionalCount = Annotated[int | None, Checked(optional(whole(1)))]
Positive = Annotated[float, Checked(positive)]
OptionalPositive = Annotated[float | None, Checked(optional(positive))]
NonNegative = Annotated[float, Checked(_non_negative)]
OptionalNonNegative = Annotated[float | None, Checked(optional(_non_negative))]
BelowOne = Annotated[float, Checked(_below_one)]
OptionalBelowOne = Annotated[float | None, Checked(optional(_below_one))]
Switch = Annotated[bool, Checked(switch)]
OptionalSwitch = Annotated[bool | None, Checked(optional(switch))]
AutoSwitch = Annotated[bool | Auto, Checked(auto_or(switch))]
Seconds = Annotated[float, Checked(number(least=0, most=10**7))]
OptionalText = Annotated[str | None, Checked(optional(values.text))]
OptionalPath = Annotated[str | None, Checked(optional(values.path))]

# The keys that our own parts and augmentations take.
_PART_KEYS = {
    **dict.fromkeys(("lr", "eps"), positive),
    **dict.fromkeys(("momentum", "beta1", "beta2", "trim"), _below_one),
    **dict.fromkeys(("weight_decay", "exploration"), _non_negative),
    **dict.fromkeys(("nesterov", "bias_correction"), switch),
    "prior": share,
    "exhaustive_up_to": whole(1, 20),
    "padding": whole(0, 1000),
}


def named(names: Any) -> values.Check:
    """A name, or a section with `name` and that thing's own keys."""
    check_name = choice(names, or_import=True)

    def check(value: Any) -> Any:
        if not isinstance(value, dict):
            return check_name(value)
        if "name" not in value:
            raise ValueError(f"needs a name; choose from {', '.join(names)}")
        spec = {**value, "name": check_name(value["name"])}
        if not values.is_import_path(spec["name"]):
            for key in _PART_KEYS.keys() & spec.keys():
                try:
                    spec[key] = _PART_KEYS[key](spec[key])
                except ValueError as error:
                    raise KeyProblem(key, str(error)) from None
        return spec

    return check


def part_of(kind: str) -> Checked:
    check = named(registry.PARTS[kind])
    return Checked(lambda value: None if value is None else check(value))


def augmentation(value: Any) -> Any:
    try:
        return False if str(value).lower() == "none" else switch(value)
    except ValueError:
        return named(registry.AUGMENTATIONS)(value)


def list_of(check: values.Check, least: int = 0) -> values.Check:
    """A lone value is a list of one."""

    def check_each(value: Any) -> list[Any]:
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        if len(items) < least:
            raise ValueError("is an empty list")
        return [check(item) for item in items]

    return check_each


def device_name(value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"cuda:[0-9]{1,2}", value.lower()):
        return f"cuda:{int(value[5:])}"
    return str(choice(["auto", "cpu", "cuda"])(value))


def cluster_address(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"auto|\S+:[0-9]{1,5}", value):
        raise ValueError(f"expected HOST:PORT or auto, but found {values.show(value)}")
    return value
