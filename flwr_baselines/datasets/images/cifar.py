"""CIFAR-10 and CIFAR-100 (Krizhevsky 2009): the Python or binary version, packed or unpacked."""

import io
import pickle
import tarfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from flwr_baselines.datasets.common.cache import cache_folder, cached
from flwr_baselines.datasets.common.dataset import UNREADABLE, Dataset, Images, Labels
from flwr_baselines.datasets.common.download import download
from flwr_baselines.errors import InputError

_MEAN, _STD = [0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010]
_PIXELS = 3 * 32 * 32


@dataclass(frozen=True)
class _Edition:
    stem: str
    md5: str
    folders: tuple[str, str]
    train: tuple[str, ...]
    test: str
    meta: tuple[str, str]
    prefix: str  # Of the label keys, in the Python version.
    label_bytes: int  # Before each image, in the binary version.


HOST = "https://www.cs.toronto.edu/~kriz/"
EDITIONS = {
    "cifar10": _Edition(
        "cifar-10",
        "c58f30108f718f92721af3b95e74349a",
        ("cifar-10-batches-py", "cifar-10-batches-bin"),
        tuple(f"data_batch_{number}" for number in range(1, 6)),
        "test_batch",
        ("batches.meta", "batches.meta.txt"),
        prefix="",
        label_bytes=1,
    ),
    "cifar100": _Edition(
        "cifar-100",
        "eb9058c3a382ffc7106e4002c42a8d85",
        ("cifar-100-python", "cifar-100-binary"),
        ("train",),
        "test",
        ("meta", "fine_label_names.txt"),
        prefix="fine_",
        label_bytes=2,
    ),
}


def cifar10(root: str | None) -> Dataset:
    return _load("cifar10", root)


def cifar100(root: str | None) -> Dataset:
    return _load("cifar100", root)


def _load(name: str, root: str | None) -> Dataset:
    edition = EDITIONS[name]
    source = _locate(edition, Path(root) if root else cache_folder() / "downloads")
    files = [source] if source.is_file() else _own_files(edition, source)
    return cached(name, str(source), files, lambda _: _decode(edition, source))


def _locate(edition: _Edition, root: Path) -> Path:
    for folder in (*(root / name for name in edition.folders), root):
        if any((folder / name).is_file() for name in edition.meta):
            return folder
    archives = [root / f"{edition.stem}-{kind}.tar.gz" for kind in ("python", "binary")]
    if found := next((path for path in (root, *archives) if path.is_file()), None):
        return found
    download(HOST, archives[0], edition.md5)
    return archives[0]


def _own_files(edition: _Edition, folder: Path) -> list[Path]:
    batches = [name + ending for name in (*edition.train, edition.test) for ending in ("", ".bin")]
    return [folder / name for name in (*edition.meta, *batches) if (folder / name).is_file()]


def _decode(edition: _Edition, source: Path) -> Dataset:
    try:
        files = _read_files(edition, source)
        if edition.meta[0] in files:
            names = _unpickle(files[edition.meta[0]])[f"{edition.prefix}label_names"]
        else:
            names = files[edition.meta[1]].decode().split()
        arrays: dict[str, Any] = {}
        for split, parts in (("train", edition.train), ("test", (edition.test,))):
            images, labels = zip(*(_batch(edition, files, part) for part in parts), strict=True)
            planes = np.concatenate(images).reshape(-1, 3, 32, 32)
            arrays[f"x_{split}"] = np.ascontiguousarray(planes.transpose(0, 2, 3, 1))
            arrays[f"y_{split}"] = np.concatenate(labels).astype(np.int64)
    except (*UNREADABLE, KeyError, tarfile.TarError, pickle.PickleError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{source} is not a whole copy of {edition.stem.upper()} ({cause}); "
            "remove it to have it downloaded again"
        ) from None
    return replace(Dataset.of(arrays, names), mean=_MEAN, std=_STD)


def _read_files(edition: _Edition, source: Path) -> dict[str, bytes]:
    if source.is_dir():
        return {path.name: path.read_bytes() for path in _own_files(edition, source)}
    with tarfile.open(source) as archive:
        opened = ((member, archive.extractfile(member)) for member in archive if member.isfile())
        return {Path(member.name).name: file.read() for member, file in opened if file}


def _batch(edition: _Edition, files: dict[str, bytes], name: str) -> tuple[Images, Labels]:
    if f"{name}.bin" in files:
        rows = np.frombuffer(files[f"{name}.bin"], np.uint8)
        rows = rows.reshape(-1, edition.label_bytes + _PIXELS)
        return rows[:, edition.label_bytes :], rows[:, edition.label_bytes - 1].astype(np.int64)
    batch = _unpickle(files[name])
    return batch["data"], np.array(batch[f"{edition.prefix}labels"])


class _ArraysOnly(pickle.Unpickler):
    """Unpickles only NumPy arrays. The official files are pickles, which could run any code."""

    def find_class(self, module: str, name: str) -> Any:
        builders = ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if (module, name) == ("_codecs", "encode"):
            return super().find_class(module, name)
        if module.partition(".")[0] != "numpy" or name not in builders:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def _unpickle(raw: bytes) -> dict[str, Any]:
    loaded = _ArraysOnly(io.BytesIO(raw), encoding="latin1").load()
    return {_text(key): _text(value) for key, value in loaded.items()}


def _text(value: Any) -> Any:
    """Decodes bytes to text. Copies that were saved again under Python 3 hold bytes."""
    if isinstance(value, list):
        return [_text(item) for item in value]
    return value.decode("latin1") if isinstance(value, bytes) else value
