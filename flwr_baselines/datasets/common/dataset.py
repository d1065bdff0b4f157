"""Defines `Dataset`, the decoded data that every reader returns, and the `Format` to decode to."""

import hashlib
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clients.tasks.targets import Targets
from flwr_baselines.datasets.common.account import Account
from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.common.encoding import Encoding, Profile

Images = NDArray[Any]
Labels = NDArray[np.int64]
# Per channel: the number of values, their sum and their sum of squares, each in units of 2⁻¹²⁸.
# These are whole numbers, so adding up the sites' moments gives exactly the pooled statistics.
Moments = list[list[int]]

TRAIN, VAL, TEST = range(3)
USES = {"train": TRAIN, "val": VAL, "test": TEST}
SKEW = "data.skew_by"
"""The key in a dataset's `columns` for the column that a partition skews by."""
UNREADABLE = OSError, EOFError, ValueError, zlib.error

_BLOCK_BYTES = 2**24
_UNIT = 2**128


class Depth(NamedTuple):
    """For images of more than 8 bits: the stored values that map to the pixel values 0 and 255."""

    low: int = 0
    high: int = 255
    whole: bool = True
    """Whether all values map to whole numbers from 0 to 255, so that they fit in bytes."""

    @classmethod
    def joint(cls, depths: Iterable["Depth | None"]) -> "Depth | None":
        if not (found := {depth for depth in depths if depth is not None}):
            return None
        lows, highs, wholes = zip(*found, strict=True)
        return cls(min(lows), max(highs), len(found) == 1 and wholes[0])

    @property
    def dtype(self) -> Any:
        return np.uint8 if self.whole else np.float32


@dataclass(frozen=True)
class Uncounted:
    """The examples to ignore when learning the encoding, by owner or by row of x_train."""

    owners: tuple[int, ...] = ()
    rows: tuple[int, ...] = ()


@dataclass(frozen=True)
class Format:
    """The format that data is converted to. A field that is None is decided by the data."""

    size: tuple[int, int] | None = None
    channels: int | None = None
    depth: Depth | None = None
    encoding: Encoding | None = None
    targets: Targets | None = None
    splits_by_lot: bool = False
    """Whether a row's own content decides if it is held out, as DP-SGD's ε needs."""
    uncounted: Uncounted | None = None


@dataclass(frozen=True)
class Dataset:
    """A decoded dataset, with its classes, normalisation and encoding.

    `arrays` has x_train, y_train, x_test and y_test. Images are N×H×W×C with values from 0 to 255,
    stored as bytes, or as float32 where bytes would lose precision.

    x_train is all that the clients hold. It may come with `owner`, each image's site, and with
    `use`, which marks those that were supplied as a hold-out or as a site's own test share.
    Under `Format.splits_by_lot` there is also `lot`, by which a hold-out is drawn.
    """

    arrays: Mapping[str, NDArray[Any]]
    classes: list[str]
    mean: list[float]
    std: list[float]
    moments: Moments
    sha256: str
    as_given: bool = False
    """Whether the inputs are ready for the model, rather than pixels to be normalised.

    They may then have any shape. A dictionary's entries are the fields of a structured array.
    """
    home: Path | None = None
    """The cache entry that the arrays are mapped from, if any."""
    sizes: list[list[int]] = field(default_factory=list)
    """[height, width, count] for each size of the training images that came as files."""
    depth: Depth | None = None
    notes: list[str] = field(default_factory=list)
    """Warnings for the user, such as about data that was left out or changed."""
    profile: Profile | None = None
    encoding: Encoding | None = None
    """None for images or ready-made inputs with one class each."""
    columns: Mapping[str, Column] = field(default_factory=dict)
    """A table's columns, for the rows of x_train."""
    owner_names: list[str] = field(default_factory=list)
    """The name that the data gives to each `owner`."""
    is_inherited: bool = False
    """Whether the encoding or normalisation came with the run's initial weights."""
    account: Account = field(default_factory=Account)
    faults: list[str] = field(default_factory=list)
    """Signs that the data was misread, for which a new run is refused."""

    @classmethod
    def of(
        cls, arrays: Mapping[str, NDArray[Any]], classes: Sequence[str], as_given: bool = False
    ) -> "Dataset":
        """Builds a dataset from arrays, computing its hash and its training images' statistics."""
        digest = hashlib.sha256(repr(list(classes)).encode())
        for name in sorted(arrays):
            digest.update(f"{name}{arrays[name].shape}".encode())
            for block in _blocks(arrays[name]):
                digest.update(np.ascontiguousarray(block).view(np.uint8).data)
        if as_given:
            count = arrays["x_train"].shape[3] if arrays["x_train"].ndim == 4 else 1
            mean, std, none = [0.0] * count, [1 / 255] * count, [[0, 0, 0]] * count
            return cls(arrays, list(classes), mean, std, none, digest.hexdigest(), as_given)
        moments = _moments(arrays["x_train"], arrays.get("use"))
        depth = None if arrays["x_train"].dtype == np.uint8 else Depth(whole=False)
        sha256 = digest.hexdigest()
        return cls(arrays, list(classes), *statistics(moments), moments, sha256, depth=depth)

    @classmethod
    def empty(
        cls,
        classes: Sequence[str],
        size: tuple[int, int],
        channels: int,
        encoding: Encoding | None = None,
    ) -> "Dataset":
        as_given = encoding is not None and encoding.inputs != "pixels"
        x = (
            encoding.sample(0)
            if encoding and as_given
            else np.empty((0, *size, channels), np.uint8)
        )
        y = encoding.blank_labels(x) if encoding else np.empty(0, np.int64)
        arrays = {"x_train": x, "y_train": y, "x_test": x, "y_test": y}
        return replace(cls.of(arrays, classes, as_given), encoding=encoding)

    def normalised_without(self, rows: NDArray[np.int64]) -> "Dataset":
        """Returns the dataset with its pixel statistics recomputed without these training rows."""
        if self.as_given:
            return self
        uses = np.array(self.uses)
        uses[rows] = TEST
        mean, std = statistics(moments := _moments(self.arrays["x_train"], uses))
        return replace(self, mean=mean, std=std, moments=moments)

    @property
    def targets(self) -> Targets:
        return self.encoding.targets if self.encoding else "class"

    @cached_property
    def vocabulary(self) -> int:
        """The size of the vocabulary, or 0 if the inputs are not tokens."""
        return (
            self.encoding.vocabulary
            if self.encoding
            else max(vocabulary_of(self.arrays[f"x_{s}"]) for s in ("train", "test"))
        )

    @property
    def labels(self) -> Labels:
        return self.arrays["y_train"]

    @cached_property
    def uses(self) -> NDArray[Any]:
        return np.asarray(self.arrays.get("use", np.full(len(self.labels), TRAIN)))

    @property
    def form(self) -> Format:
        return Format(self.size, self.channels, self.depth, self.encoding)

    @property
    def has_images(self) -> bool:
        return self.arrays["x_train"].ndim == 4

    @property
    def channels(self) -> int:
        return int(self.arrays["x_train"].shape[3]) if self.has_images else 1

    @property
    def size(self) -> tuple[int, int]:
        _, height, width, _ = self.arrays["x_train"].shape if self.has_images else (1, 1, 1, 1)
        return height, width


def tokens_in(inputs: NDArray[Any]) -> NDArray[Any] | None:
    tokens = inputs["input_ids"] if "input_ids" in (inputs.dtype.names or ()) else inputs
    return tokens if tokens.dtype.kind in "iu" and tokens.ndim == 2 else None


def vocabulary_of(inputs: NDArray[Any]) -> int:
    return 0 if (tokens := tokens_in(inputs)) is None else int(tokens.max(initial=0)) + 1


def _blocks(array: NDArray[Any]) -> list[NDArray[Any]]:
    rows = max(_BLOCK_BYTES // max(array[:1].nbytes, 1), 1)
    return [array[start : start + rows] for start in range(0, len(array), rows)]


def _moments(images: Images, uses: NDArray[Any] | None) -> Moments:
    moments, start = np.zeros((images.shape[3], 3), object), 0
    for block in _blocks(images):
        counted = block if uses is None else block[uses[start : start + len(block)] == TRAIN]
        start += len(block)
        for channel, own in enumerate(moments):
            own += np.array(_sums(counted[..., channel]), object)
    listed: Moments = moments.tolist()
    return listed


def _sums(planes: Images) -> list[int]:
    if planes.dtype == np.uint8:
        counts, levels = np.bincount(planes.ravel(), minlength=256), np.arange(256)
        return [int(counts @ levels**power) * _UNIT for power in range(3)]
    # Each image is summed by itself, so that no rounding depends on which others are with it.
    rows = np.array(planes, np.float64, order="C").reshape(-1, planes.shape[1] * planes.shape[2])
    each = [(rows**power).sum(axis=1) * float(_UNIT) for power in (1, 2)]
    return [rows.size * _UNIT, *(sum(map(int, sums.tolist())) for sums in each)]


def statistics(moments: Moments) -> tuple[list[float], list[float]]:
    """Returns each channel's mean and standard deviation, on the scale from 0 to 1."""
    means = [first / max(count, 1) / 255 for count, first, _ in moments]
    variances = [(second * n - first**2) / max(n, 1) ** 2 for n, first, second in moments]
    return means, [variance**0.5 / 255 if variance > 0 else 1.0 for variance in variances]
