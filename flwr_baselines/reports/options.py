"""The options of a report, and their checks."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from flwr_baselines.config import values
from flwr_baselines.errors import InputError, suggest


@dataclass(frozen=True)
class ReportOptions:
    at: str = "last"
    """The evaluation by which rows are compared: last, best or last5."""
    baseline: str | None = None
    """The variant that the other rows are compared with. By default, the first."""
    target: float | str = "baseline"
    """The score to reach, or "baseline" for the baseline's last score."""
    x: str = "rounds"
    """The cost that learning curves and speed-ups are measured in: rounds, clock, bytes or
    epsilon."""
    score: str | None = None
    """The score by which rows are compared. By default, the task's main score."""
    columns: Sequence[str] = ()
    """The names of logged values to add to the table, which shows the latest value of each."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """Replacement names for the figures and results.tex."""
    math: bool = False
    """Whether the text between dollar signs in a label is typeset as mathematics."""
    highlight: Sequence[str] = ()
    """Variants that stand out in the figures."""
    size: Sequence[float] | None = None
    """The width and the height of the figures that compare rows, in inches."""
    xlim: Sequence[float] | None = None
    """The range of the cost in the learning curves."""
    ylim: Sequence[float] | None = None
    """The range of the score, as its axis shows it."""


def require_fraction(target: float | str) -> None:
    """Raise `InputError` unless a target accuracy is "baseline" or a fraction up to 1."""
    if not isinstance(target, str) and not 0 < target <= 1:
        raise InputError(
            f"target: expected baseline or a fraction, such as 0.7, but found {target:g}"
        )


def check_options(given: Mapping[str, Any], variants: Sequence[str]) -> ReportOptions:
    def baseline(value: Any) -> str:
        named = [name for name in variants if name.lower() == str(value).lower()]
        if not named:
            raise ValueError(f"there is no variant {value}; {suggest(str(value), variants)}")
        return str(value) if str(value) in named else named[0]

    def target(value: Any) -> float | str:
        if str(value).lower() == "baseline":
            return "baseline"
        try:
            return float(values.read_as(float, value))
        except ValueError:
            raise ValueError(
                f"expected baseline or a score, such as 0.7, but found {value}"
            ) from None

    checks: dict[str, values.Check] = {
        "at": values.Choice(["last", "best", "last5"]),
        "baseline": baseline,
        "target": target,
        "x": values.Choice(["rounds", "clock", "bytes", "epsilon"]),
        "score": values.text,
        "columns": _columns,
        "labels": _labels,
        "math": lambda value: values.read_as(bool, value),
        "highlight": lambda value: [baseline(name) for name in _columns(value)],
        "size": _size,
        "xlim": _range,
        "ylim": _range,
    }
    checked: dict[str, Any] = {}
    for key, value in given.items():
        if key.lower() not in checks:
            raise InputError(f"{key}: unknown key; {suggest(key, checks)}")
        try:
            if value is not None:
                checked[key.lower()] = checks[key.lower()](value)
        except ValueError as error:
            raise InputError(f"{key}: {error}") from None
    if checked.get("math"):
        _require_sound_math(checked.get("labels", {}).values())
    return ReportOptions(**checked)


def _require_sound_math(labels: Iterable[str]) -> None:
    from matplotlib.mathtext import MathTextParser

    for label in labels:
        try:
            if len(re.findall(r"(?<!\\)\$", label)) % 2 or re.search(
                r"(?<!\\)[%#&]", _math_in(label)
            ):
                raise ValueError(label)
            MathTextParser("path").parse(label)
        except ValueError:
            problem = "is no mathematics that Matplotlib and LaTeX know; \\$ is a dollar sign"
            raise InputError(f"labels: {label} {problem}") from None


def _math_in(label: str) -> str:
    return "".join(re.split(r"(?<!\\)\$", label)[1::2])


def _pair(value: Any, example: str) -> list[float]:
    parts = re.split("[,:x×]", value) if isinstance(value, str) else value
    try:
        first, second = (float(part) for part in parts)
        if math.isfinite(first) and math.isfinite(second):
            return [first, second]
    except (TypeError, ValueError):
        pass
    raise ValueError(f"expected two numbers, such as {example}, but found {values.show(value)}")


def _size(value: Any) -> list[float]:
    if not all(1 <= side <= 30 for side in _pair(value, "3.5,2.5")):
        raise ValueError("the width and the height must be from 1 to 30 inches")
    return _pair(value, "3.5,2.5")


def _range(value: Any) -> list[float]:
    low, high = _pair(value, "40,80")
    if low >= high:
        raise ValueError(f"the lower limit comes first, but found {low:g} and {high:g}")
    return [low, high]


def _columns(value: Any) -> list[str]:
    return list(map(values.text, value if isinstance(value, list | tuple) else [value]))


def _labels(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected names and what to call them, but found {values.show(value)}")
    return {values.describe(old): values.describe(new) for old, new in value.items()}
