"""Describes how raw inputs become a model's inputs, and what the model's outputs stand for.

This description is saved with the weights.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from flwr_baselines.datasets.common.dataset import Dataset, Depth, Format
from flwr_baselines.datasets.common.encoding import Encoding, InputKind

METADATA_KEY = "flwr_baselines.preprocessing"
"""The key under which a safetensors file's metadata holds the preprocessing."""


class Array(BaseModel):
    """The dtype and shape of one example, for inputs that reach the model unchanged."""

    dtype: str
    shape: tuple[int, ...]


class Preprocessing(BaseModel):
    classes: list[str]
    """The names of the classes, the labels or the target columns."""
    size: tuple[int, int]
    channels: int
    mean: list[float]
    std: list[float]
    """`mean` and `std` are for pixels on the scale from 0 to 1."""
    depth: Depth | None = None
    encoding: Encoding | None = None
    given: dict[str, Array] | None = None
    """For ready-made inputs: each entry of a dictionary, or a single array under the key ""."""

    @classmethod
    def of(cls, dataset: Dataset) -> "Preprocessing":
        names = ("classes", "size", "channels", "mean", "std", "depth", "encoding")
        found = cls(**{name: getattr(dataset, name) for name in names})
        if dataset.as_given and found.input_kind in ("pixels", "given"):
            x = dataset.arrays["x_train"]
            entries = {name: x[name] for name in x.dtype.names or ()} or {"": x}
            found.given = {
                name: Array(dtype=own.dtype.name, shape=own.shape[1:])
                for name, own in entries.items()
            }
        return found

    @property
    def input_kind(self) -> InputKind:
        if self.given is not None:
            return "given"
        return self.encoding.inputs if self.encoding else "pixels"

    @property
    def form(self) -> Format:
        return Format(self.size, self.channels, self.depth, self.encoding)

    @property
    def given_dtype(self) -> np.dtype[Any]:
        """The NumPy dtype of one whole ready-made example, including its shape."""
        assert self.given is not None
        if alone := self.given.get(""):
            return np.dtype((alone.dtype, alone.shape))
        return np.dtype([(name, own.dtype, own.shape) for name, own in self.given.items()])

    def sample(self, count: int) -> NDArray[Any]:
        """Made-up inputs, in the form of a dataset's array."""
        if self.input_kind == "pixels":
            pixels = np.random.default_rng(0).integers(256, size=(count, *self.size, self.channels))
            return pixels.astype((self.depth or Depth()).dtype)
        if self.input_kind == "given":
            return np.ones(count, self.given_dtype)
        assert self.encoding is not None
        return self.encoding.sample(count)

    def blank_dataset(self) -> Dataset:
        """Returns an empty dataset in this format, for code that prepares inputs by a `Dataset`."""
        blank = Dataset.empty(self.classes, self.size, self.channels, self.encoding)
        if self.given is not None:
            x = np.empty(0, self.given_dtype)
            blank = replace(
                blank, arrays={**blank.arrays, "x_train": x, "x_test": x}, as_given=True
            )
        return replace(blank, mean=self.mean, std=self.std, depth=self.depth)
