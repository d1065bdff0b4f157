"""MNIST (LeCun et al.) and Fashion-MNIST (Xiao et al. 2017), from IDX files, gzipped or not."""

import gzip
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flwr_baselines.datasets.common.cache import cache_folder, cached
from flwr_baselines.datasets.common.dataset import UNREADABLE, Dataset, Images
from flwr_baselines.datasets.common.download import download
from flwr_baselines.errors import InputError

FILES = {
    "x_train": "train-images-idx3-ubyte",
    "y_train": "train-labels-idx1-ubyte",
    "x_test": "t10k-images-idx3-ubyte",
    "y_test": "t10k-labels-idx1-ubyte",
}


@dataclass(frozen=True)
class _Edition:
    folder: str  # The same as torchvision's, so that its downloads can be reused.
    host: str
    md5: tuple[str, ...]
    classes: tuple[str, ...]


_GARMENTS = "T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot"
EDITIONS = {
    "mnist": _Edition(
        "MNIST/raw",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        (
            "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "d53e105ee54ea40749a09fcbcd1e9432",
            "9fb629c4189551a2d022fa330f9573f3",
            "ec29112dd5afa0611ce80d1b7f02629c",
        ),
        tuple("0123456789"),
    ),
    "fmnist": _Edition(
        "FashionMNIST/raw",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        (
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "25c81989df183df01b3e8a0aad5dffbe",
            "bef4ecab320f06d8554ea6380940ec79",
            "bb300cfdad3c16e7a12a480ee83cd310",
        ),
        tuple(_GARMENTS.split(", ")),
    ),
}


def mnist(root: str | None) -> Dataset:
    return _load("mnist", root)


def fmnist(root: str | None) -> Dataset:
    return _load("fmnist", root)


def _load(name: str, root: str | None) -> Dataset:
    edition = EDITIONS[name]
    base = Path(root) if root else cache_folder() / "downloads"
    paths = {
        array: _locate(edition, base, stem, md5)
        for (array, stem), md5 in zip(FILES.items(), edition.md5, strict=True)
    }
    return cached(name, str(base), paths.values(), lambda _: _decode(paths, edition))


def _locate(edition: _Edition, root: Path, stem: str, md5: str) -> Path:
    # Some unpackers turn the last hyphen but one into a dot.
    for name in (f"{stem}.gz", stem, stem.replace("-idx", ".idx")):
        for folder in (root / edition.folder, root):
            if (folder / name).is_file():
                return folder / name
    target = root / edition.folder / f"{stem}.gz"
    download(edition.host, target, md5)
    return target


def _decode(paths: dict[str, Path], edition: _Edition) -> Dataset:
    arrays: dict[str, Any] = {}
    for split in ("train", "test"):
        images, labels = _read_idx(paths[f"x_{split}"], 3), _read_idx(paths[f"y_{split}"], 1)
        if len(images) != len(labels) or labels.max(initial=0) >= len(edition.classes):
            raise InputError(f"{paths[f'y_{split}']} does not belong to {paths[f'x_{split}'].name}")
        arrays |= {f"x_{split}": images[..., None], f"y_{split}": labels.astype(np.int64)}
    return Dataset.of(arrays, edition.classes)


def _read_idx(path: Path, axes: int) -> Images:
    try:
        raw = path.read_bytes()
        if raw.startswith(b"\x1f\x8b"):
            raw = gzip.decompress(raw)
        if raw[:4] != bytes([0, 0, 8, axes]):
            raise ValueError("its header is wrong")
        shape = np.frombuffer(raw, ">u4", count=axes, offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * axes).reshape(shape)
    except UNREADABLE as error:
        raise InputError(
            f"{path} is not a whole IDX file ({error}); remove it to have it downloaded again"
        ) from None
