"""A user's images, as train/<class>/* and test/<class>/*."""

import logging
import os
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from flwr_baselines.datasets.cache import cached
from flwr_baselines.datasets.dataset import Dataset
from flwr_baselines.datasets.images import common_format, decode_all
from flwr_baselines.errors import InputError, suggest

_log = logging.getLogger(__name__)

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"}

# The images of one split, each with the name of its class.
Listing = list[tuple[Path, str]]


def folder(root: str) -> Dataset:
    base = Path(root)
    if not base.is_dir():
        raise InputError(f"data.root: there is no folder {base}")
    splits = {split: _list_split(base, split) for split in ("train", "test")}
    if not splits["train"]:
        raise InputError(f"data.root: {base} has no images under train/<class>/")
    files = [path for listing in splits.values() for path, _ in listing]
    return cached("folder", str(base), files, lambda entry: _decode(splits, entry))


def _list_split(root: Path, split: str) -> Listing:
    found = [entry for entry in _entries(root) if entry.name.lower() == split and entry.is_dir()]
    if not found:
        return []
    endings = {end for end, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    listing, others = [], []
    for entry in _entries(Path(found[0].path)):
        for path in _files(entry):
            if path.suffix.lower() not in endings:
                others.append(path)
            elif not entry.is_dir():
                raise InputError(f"{path} has no class; move it into {split}/<class>/")
            else:
                # macOS stores accents apart from their letters.
                listing.append((path, unicodedata.normalize("NFC", entry.name)))
    if others:
        _log.warning("Skipped %d files that are not images, such as %s.", len(others), others[0])
    return listing


def _entries(parent: Path) -> list[os.DirEntry[str]]:
    with os.scandir(parent) as entries:
        wanted = [
            e for e in entries if not e.name.startswith(".") and e.name.lower() not in _LITTER
        ]
    return sorted(wanted, key=lambda entry: unicodedata.normalize("NFC", entry.name))


def _files(entry: os.DirEntry[str]) -> list[Path]:
    if entry.is_dir():
        return [path for inner in _entries(Path(entry.path)) for path in _files(inner)]
    if not entry.is_file():
        raise InputError(f"{entry.path} is a link to nothing; mend or remove it")
    return [Path(entry.path)]


def _decode(splits: dict[str, Listing], entry: Path | None) -> Dataset:
    classes = sorted({name for _, name in splits["train"]})
    labels = {name: label for label, name in enumerate(classes)}
    for split, listing in splits.items():
        if stray := next((item for item in listing if item[1] not in labels), None):
            raise InputError(
                f"{stray[0].parent}: the class {stray[1]} is in {split}/ but not in train/; "
                + suggest(stray[1], classes)
            )
    _log.info("Decoding %s images, once.", f"{sum(map(len, splits.values())):,}")
    form = common_format([path for path, _ in splits["train"]])
    arrays: dict[str, Any] = {}
    for split, listing in splits.items():
        file = entry and entry / f"x_{split}.npy"
        arrays[f"x_{split}"] = decode_all([path for path, _ in listing], form, file)
        arrays[f"y_{split}"] = np.array([labels[name] for _, name in listing], np.int64)
    return Dataset.of(arrays, classes)
