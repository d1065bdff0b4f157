"""Decodes and caches the images that a table lists or contains."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flwr_baselines.datasets.common.cache import cached
from flwr_baselines.datasets.common.dataset import Dataset, Format
from flwr_baselines.datasets.images.decoding import decode_all, survey


class Packed(io.BytesIO):
    """An image file that lies inside another file."""

    def __init__(self, raw: bytes, place: str) -> None:
        super().__init__(raw)
        self._place = place

    def __str__(self) -> str:
        return self._place


def decode_listed(files: Sequence[Any], training: NDArray[np.bool_], form: Format) -> Dataset:
    """Decodes all the files, in order, into `x_train`. Each file is a path or a `Packed`."""
    digest = hashlib.sha256(training.tobytes())
    for file in files:
        digest.update(file.getvalue() if isinstance(file, Packed) else bytes(file))

    def decode(entry: Path | None) -> Dataset:
        leading = [file for file, trains in zip(files, training, strict=True) if trains] or files
        found = survey(leading, files, form)
        images = decode_all(files, found, entry and entry / "x_train.npy")
        facts: Any = {"sizes": found.sizes, "depth": found.depth, "notes": found.notes}
        return replace(Dataset.of({"x_train": images}, []), **facts)

    identity = [digest.hexdigest(), form.size, form.channels, form.depth]
    return cached("listed", identity, [file for file in files if isinstance(file, Path)], decode)
