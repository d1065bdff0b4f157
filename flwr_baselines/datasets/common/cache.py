"""Caches decoded datasets as memory-mapped files, which the workers on a machine share."""

import hashlib
import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path

import numpy as np
from filelock import FileLock
from pydantic import TypeAdapter

from flwr_baselines.datasets.common.account import Account
from flwr_baselines.datasets.common.dataset import Dataset, Depth
from flwr_baselines.datasets.common.encoding import Encoding, Profile

_log = logging.getLogger(__name__)

# Raise this when a reader's output changes; older entries are then rebuilt.
_FORMAT = 6
_TYPED = {"depth": Depth, "profile": Profile, "encoding": Encoding, "account": Account}
_PLAIN = ("classes", "mean", "std", "moments", "sha256", "as_given", "sizes", "notes")
_FACTS = (*_PLAIN, "owner_names", *_TYPED)


def cache_folder() -> Path:
    if chosen := os.environ.get("FLWR_BASELINES_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "flwr-baselines"


def cached(
    name: str, identity: object, sources: Iterable[Path], decode: Callable[[Path | None], Dataset]
) -> Dataset:
    """Returns the cached dataset for `identity`, decoding it again if damaged or out of date.

    `decode` may write `<array name>.npy` straight into the folder it is given, if any.
    """
    entry = cache_folder() / "decoded" / f"{name}-{_digest([identity])[:16]}"
    stats = ((str(path), path.stat()) for path in sources)
    stamp = _digest([_FORMAT, *((path, s.st_size, s.st_mtime_ns) for path, s in stats)])
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if not _is_sound(entry, stamp):
                _build(entry, stamp, decode)
            return open_entry(entry)
    except OSError as error:
        _log.warning("The data cannot be cached in %s (%s).", entry.parent, error.strerror)
        return decode(None)


def open_entry(entry: Path) -> Dataset:
    index = json.loads((entry / "index.json").read_bytes())
    arrays = {name: np.load(entry / f"{name}.npy", mmap_mode="r") for name in index["crc32"]}
    facts = index["facts"]
    facts |= {
        n: TypeAdapter(kind).validate_python(facts[n]) for n, kind in _TYPED.items() if facts[n]
    }
    return Dataset(arrays, home=entry, **facts)


def _build(entry: Path, stamp: str, decode: Callable[[Path | None], Dataset]) -> None:
    # Removed, not overwritten: a run that has the old files mapped keeps them.
    shutil.rmtree(entry, ignore_errors=True)
    entry.mkdir()
    try:
        dataset = decode(entry)
        for name, array in dataset.arrays.items():
            if not (entry / f"{name}.npy").exists():
                np.save(entry / f"{name}.npy", np.ascontiguousarray(array))
        facts = json.loads(
            json.dumps({name: getattr(dataset, name) for name in _FACTS}, default=asdict)
        )
        sums = {name: _crc32(entry / f"{name}.npy") for name in dataset.arrays}
        index = {"stamp": _digest([stamp, facts]), "facts": facts, "crc32": sums}
        (entry / "index.json").write_text(json.dumps(index))
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise


def _is_sound(entry: Path, stamp: str) -> bool:
    try:
        index = json.loads((entry / "index.json").read_bytes())
        return index["stamp"] == _digest([stamp, index["facts"]]) and all(
            _crc32(entry / f"{name}.npy") == crc for name, crc in index["crc32"].items()
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return crc


def _digest(values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()
