"""Reads a user's arrays from an npz file."""

import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from flwr_baselines.datasets.arrays.named import from_arrays
from flwr_baselines.datasets.common import rules
from flwr_baselines.datasets.common.cache import cached
from flwr_baselines.datasets.common.dataset import UNREADABLE, Dataset, Format
from flwr_baselines.datasets.common.unlabelled import Unlabelled
from flwr_baselines.errors import InputError
from flwr_baselines.host.resources import free_memory


def npz(
    root: str, form: Format | None = None, one_site: bool = False, unlabelled: Unlabelled = None
) -> Dataset:
    path = Path(root)
    if path.is_dir() and len(inside := list(path.glob("*.npz"))) == 1:
        path = inside[0]
    if not path.is_file():
        raise InputError(f"data.root: {path} is not an npz file")
    wanted = replace(form, size=None, channels=None, depth=None) if form else Format()
    identity = [str(path), wanted, one_site, unlabelled, rules.in_force()]
    dataset = cached("npz", identity, [path], lambda _: _decode(path, wanted, one_site, unlabelled))
    files = [replace(entry, path=f"{path} ({entry.path})") for entry in dataset.account.files]
    notes = [f"{path}: {note}" for note in dataset.notes]
    return replace(dataset, notes=notes, account=replace(dataset.account, files=files))


def _decode(path: Path, form: Format, one_site: bool, unlabelled: Unlabelled) -> Dataset:
    try:
        with zipfile.ZipFile(path) as packed:
            _require_room(path, sum(member.file_size for member in packed.infolist()))
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
    except InputError:
        raise
    except (*UNREADABLE, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not an npz file of plain arrays: {error}") from None
    try:
        return from_arrays(arrays, one_site=one_site, form=form, unlabelled=unlabelled)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _require_room(path: Path, unpacked: int) -> None:
    needed = 2 * unpacked  # The arrays, and a converted copy.
    if needed > (free := free_memory()):
        raise InputError(
            f"{path} unpacks to {unpacked / 1e9:,.1f} GB and needs twice that to be read, but "
            f"{free / 1e9:,.1f} GB of memory is free; an image folder need not fit in memory"
        )
