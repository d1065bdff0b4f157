"""What figures and the paper's table call a row, a key and a point of the grid."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from flwr_baselines.config.values import describe
from flwr_baselines.host.terminal import printable
from flwr_baselines.reports.collect import Group

MATH = "\ue001"
"""A placeholder in a name for a dollar sign that begins or ends mathematics."""


def printable_label(name: str) -> str:
    return MATH.join(map(printable, name.split(MATH)))


class Names:
    """The names to display. `labels` may rename a variant, a key, a value or a `key=value`."""

    def __init__(self, keys: Sequence[str], labels: Mapping[str, str], math: bool) -> None:
        """With `math`, the text between dollar signs in a label is typeset as mathematics."""
        self._labels = {old: _with_math(new) if math else new for old, new in labels.items()}
        ends = [key.removesuffix(".name").rpartition(".")[2] for key in keys]
        self._short = {k: end for k, end in zip(keys, ends, strict=True) if ends.count(end) == 1}

    def key(self, key: str) -> str:
        return self._labels.get(key, self._short.get(key, key).replace("_", " "))

    def value(self, key: str, value: Any) -> str:
        text = describe(value)
        return self._labels.get(f"{key}={text}", self._labels.get(text, printable(text)))

    def point(self, point: Mapping[str, Any]) -> str:
        def one(key: str, value: Any) -> str:
            if key == "strategy" or f"{key}={describe(value)}" in self._labels:
                return self.value(key, value)
            return f"{self.key(key)}{' =' if isinstance(value, int | float) else ':'} " + (
                self.value(key, value)
            )

        return ", ".join(one(key, value) for key, value in point.items())

    def row(self, group: Group, keys: Collection[str] | None = None) -> str:
        """A row's name: its variant and its values for the grid's `keys`, by default all keys."""
        point = self.point({k: v for k, v in group.point.items() if keys is None or k in keys})
        variant = self._labels.get(group.variant, printable(group.variant))
        name = point if point and variant == "base" else f"{variant} {point}".strip()
        return name + " (simulated ε)" * group.simulates_privacy


def apart_from_the_method(point: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in point.items() if key != "strategy"}


def _with_math(label: str) -> str:
    return re.sub(r"(?<!\\)\$", MATH, label).replace(r"\$", "$")
