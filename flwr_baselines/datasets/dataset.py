"""A decoded dataset."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Images = NDArray[np.uint8]
Labels = NDArray[np.int64]

_BLOCK_BYTES = 2**24


@dataclass(frozen=True)
class Dataset:
    """`arrays` has x_train, y_train, x_test and y_test. Images are N×H×W×C bytes."""

    arrays: Mapping[str, NDArray[Any]]
    classes: list[str]
    mean: list[float]
    std: list[float]
    sha256: str
    home: Path | None = None
    """The cache entry that the arrays are mapped from, if any."""

    @classmethod
    def of(cls, arrays: Mapping[str, NDArray[Any]], classes: Sequence[str]) -> "Dataset":
        """With the statistics of its own training images."""
        digest = hashlib.sha256(repr(list(classes)).encode())
        for name in sorted(arrays):
            digest.update(f"{name}{arrays[name].shape}".encode())
            for block in _blocks(arrays[name]):
                digest.update(np.ascontiguousarray(block).data)
        return cls(arrays, list(classes), *_statistics(arrays["x_train"]), digest.hexdigest())

    @property
    def labels(self) -> Labels:
        return self.arrays["y_train"]

    @property
    def channels(self) -> int:
        return int(self.arrays["x_train"].shape[3])

    @property
    def size(self) -> tuple[int, int]:
        _, height, width, _ = self.arrays["x_train"].shape
        return height, width


def _blocks(array: NDArray[Any]) -> list[NDArray[Any]]:
    rows = max(_BLOCK_BYTES // max(array[:1].nbytes, 1), 1)
    return [array[start : start + rows] for start in range(0, len(array), rows)]


def _statistics(images: Images) -> tuple[list[float], list[float]]:
    """From histograms, which are exact, so every machine finds the same numbers."""
    levels = np.arange(256, dtype=object)
    means, deviations = [], []
    for channel in range(images.shape[3]):
        each = [
            np.bincount(block[..., channel].ravel(), minlength=256) for block in _blocks(images)
        ]
        counts = np.sum(each, axis=0).astype(object)
        total, first, second = (int((counts * levels**power).sum()) for power in range(3))
        means.append(first / total / 255)
        deviations.append(((second * total - first**2) / total**2) ** 0.5 / 255 or 1.0)
    return means, deviations
