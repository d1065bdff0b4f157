"""Defines `Encoding`, which says how rows become tensors.

An encoding is derived from profiles. Each site can make a `Profile` of its own data, and the
profiles can be pooled.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from clients.tasks.targets import Targets
from flwr_baselines.datasets.common.columns import Summary
from flwr_baselines.datasets.common.names import in_class_order, unify

InputKind = Literal["pixels", "given", "columns", "characters", "tokens"]

MOST_CATEGORIES = 1000
PADDING = -1
ITEM = "\ue000"
"""In a cell that holds a list, this comes before each item. An empty list is this alone."""
IMAGE_SIDES = (-1, -1)
"""In a target's shape, these stand for the height and the width of the image."""
COLOURS = 2**24
"""A mask's pixel that is not grey has this value plus 0xRRGGBB."""
_FEW_CLASSES = 20
_MOST_MASK_CLASSES = 256


@dataclass(frozen=True)
class Profile:
    """Describes one party's data in statistics and names only. Inputs come from training rows."""

    inputs: InputKind
    features: dict[str, Summary] = field(default_factory=dict)
    targets: dict[str, Summary] = field(default_factory=dict)
    """Empty for text that is its own target."""
    alphabet: str = ""
    vocabulary: int = 0
    pad_token: int = 0
    shape: tuple[int, ...] = ()
    """The shape of one input, if inputs are given ready for the model."""
    dtype: str = "float32"
    wanted: Targets | None = None
    """The kind of target, if the config or the data's form leaves no choice."""
    target_shape: tuple[int, ...] = ()
    """The shape of one target, if each target is a whole array."""
    target_dtype: str = "float32"
    end_token: int = 0
    """The token that ends a response."""


@dataclass(frozen=True)
class Encoding:
    inputs: InputKind
    targets: Targets
    outputs: list[str]
    """The classes, labels or target columns."""
    target_scales: list[tuple[float, float]] = field(default_factory=list)
    """The mean and standard deviation by which each target is standardised."""
    numbers: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The mean and standard deviation of each numeric column. These inputs come first, in order."""
    categories: dict[str, list[str]] = field(default_factory=dict)
    """Each categorical column's values. Their one-hot inputs follow the numeric inputs."""
    alphabet: str = ""
    """The known characters, with ids from 2. Padding is 0, and any other character is 1."""
    vocabulary: int = 0
    pad_token: int = 0
    shape: tuple[int, ...] = ()
    dtype: str = "float32"
    target_shape: tuple[int, ...] = ()
    """The shape of one target, if each target is a whole array. It may end in `IMAGE_SIDES`."""
    target_dtype: str = "float32"
    end_token: int = 0

    @classmethod
    def of(cls, profiles: Sequence[Profile]) -> "Encoding":
        """Pools profiles into one encoding. Raises `ValueError` if their kinds of data differ."""
        first = _require_alike(profiles)
        features, targets = (_pooled(profiles, part) for part in ("features", "targets"))
        kind = first.wanted or _kind_of(targets)
        alphabet = "".join(sorted({char for profile in profiles for char in profile.alphabet}))
        numbers = {name: own.scale for name, own in features.items() if own.spreads}
        categories = {name: sorted(own.all_names) for name, own in features.items() if own.names}
        for name in (n for n, own in categories.items() if len(own) > MOST_CATEGORIES):
            raise ValueError(too_many_categories(name, len(categories[name])))
        width = len(numbers) + sum(map(len, categories.values()))
        vocabulary = max(profile.vocabulary for profile in profiles)
        return cls(
            first.inputs,
            kind,
            _outputs(kind, targets),
            [own.scale for own in targets.values()] if kind == "standardised" else [],
            numbers,
            categories,
            alphabet,
            len(alphabet) + 2 if first.inputs == "characters" else vocabulary,
            first.pad_token,
            (width,) if first.inputs == "columns" else first.shape,
            first.dtype,
            first.target_shape,
            first.target_dtype,
            first.end_token,
        )

    @property
    def is_text(self) -> bool:
        return self.inputs in ("characters", "tokens")

    @property
    def has_target_maps(self) -> bool:
        """Whether a target has a value for each pixel, and so is resized with its image."""
        return self.target_shape[-2:] == IMAGE_SIDES

    def sample(self, count: int) -> NDArray[Any]:
        """Returns synthetic inputs of the right shape, the same in every process, without data."""
        rng = np.random.default_rng(0)
        if self.is_text or np.dtype(self.dtype).kind in "iu":
            shape = (count, *(self.shape or (4,)))
            return rng.integers(max(self.vocabulary, 2), size=shape).astype(self.dtype)
        return rng.standard_normal((count, *self.shape)).astype(self.dtype)

    def blank_labels(self, inputs: NDArray[Any]) -> NDArray[Any]:
        if shape := self.target_shape:
            shape = (*shape[:-2], *inputs.shape[1:3]) if self.has_target_maps else shape
            return np.zeros((len(inputs), *shape), self.target_dtype)
        if self.targets in ("token", "response"):
            return np.zeros(inputs.shape[:2], np.int64)
        if self.targets == "class":
            return np.zeros(len(inputs), np.int64)
        return np.zeros((len(inputs), len(self.outputs)), np.float32)


def mask_class_name(value: int) -> str:
    return str(value) if value < COLOURS else f"#{value - COLOURS:06x}"


def mask_value(name: str) -> int:
    return COLOURS + int(name[1:], 16) if name.startswith("#") else int(name)


def too_many_categories(column: str, count: int) -> str:
    return (
        f"the column {column} has {count:,} different values, and the limit for categories is "
        f"{MOST_CATEGORIES:,}; name it in data.ignore, or as data.text"
    )


def labels_in(cell: str) -> list[str]:
    """Splits a cell into its labels.

    Bars, semicolons or commas separate them, unless the cell comes from a file that has real lists.
    """
    if cell.startswith(ITEM):
        return [name for part in cell.split(ITEM) if (name := part.strip())]
    return [name for part in re.split("[|;,]", cell) if (name := part.strip(" []'\""))]


def _require_alike(profiles: Sequence[Profile]) -> Profile:
    first = profiles[0]
    for other in profiles[1:]:
        if odd := {*first.features, *first.targets} ^ {*other.features, *other.targets}:
            raise ValueError(f"the column {min(odd)} is at some sites and not at others")
        forms = [
            (p.inputs, p.shape, p.dtype, p.pad_token, p.wanted, p.target_shape, p.target_dtype)
            for p in (first, other)
        ]
        if forms[0] != forms[1]:
            raise ValueError("the sites' inputs or targets are not of one kind and shape")
    return first


def _pooled(profiles: Sequence[Profile], part: str) -> dict[str, Summary]:
    each: list[dict[str, Summary]] = [getattr(profile, part) for profile in profiles]
    pooled = {name: Summary.pooled([own[name] for own in each]) for name in each[0]}
    for name in (name for name, own in pooled.items() if own.has_text and own.spreads):
        raise ValueError(
            f"the column {name} has numbers at one site and text at another; if they are "
            "categories, name it in data.categorical"
        )
    return pooled


def _kind_of(targets: dict[str, Summary]) -> Targets:
    """Guesses the kind of target.

    Whole numbers are classes if there are few, or if they count up from 0 or 1 without a gap.
    """
    if not targets:
        return "token"
    if any(own.continuous or own.withheld for own in targets.values()):
        return "standardised"
    first, *others = targets.values()
    if others:
        binary = all(own.all_names <= {"0", "1"} for own in targets.values())
        return "labels" if binary else "standardised"
    if first.has_text or len(first.all_names) <= _FEW_CLASSES:
        return "class"
    return "class" if are_classes(sorted(map(int, first.all_names))) else "standardised"


def are_classes(numbers: Sequence[float]) -> bool:
    """Whether these sorted, distinct whole numbers are few, or count up from 0 or 1 with no gap."""
    if len(numbers) <= _FEW_CLASSES:
        return True
    return numbers[0] in (0, 1) and numbers[-1] - numbers[0] == len(numbers) - 1


def _outputs(kind: Targets, targets: dict[str, Summary]) -> list[str]:
    if kind == "class":
        (own,) = targets.values()
        return in_class_order(unify(own.names)[0].values())
    if kind == "mask":
        # 0 is the background even if no pixel has it, so that no other class is left unscored.
        names = sorted({"0", *targets["mask"].all_names}, key=mask_value)
        if len(names) > _MOST_MASK_CLASSES:
            raise ValueError(
                f"the masks have {len(names):,} different values, and the limit for classes is "
                f"{_MOST_MASK_CLASSES}; give each class one value"
            )
        return names
    if kind == "labels" and (listed := [own for own in targets.values() if own.has_text]):
        return in_class_order(listed[0].all_names)
    return list(targets)
