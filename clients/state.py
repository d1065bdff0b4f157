"""Client state on disk: one immutable file per client and round."""

import hashlib
import json
import os
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from clients.vector import Tensors, bytes_on_host


class StateStore:
    """A folder that holds the clients' state, with one file for each client and version.

    A version is the round in which the state was saved. A retry or a resumed server can therefore
    name the state to go back to.

    Args:
        folder: The folder for the files. It is created by the first save.
        durable: Whether each save waits for the disk, so that the state survives a power cut.
    """

    def __init__(self, folder: str | os.PathLike[str], *, durable: bool = False) -> None:
        self.folder = Path(folder)
        self._durable = durable

    def path(self, client_id: int, version: int) -> Path:
        """Return the path of the file for that client and version, whether or not it exists."""
        return self.folder / str(client_id) / f"{version}.safetensors"

    def load(self, client_id: int, version: int) -> Tensors:
        """Read a client's state.

        Args:
            client_id: The client's id.
            version: The round in which the state was saved. Version 0 is the empty state of a
                client that has not trained yet.

        Returns:
            The tensors by name, on the CPU.

        Raises:
            OSError: If the file is missing or damaged.
        """
        if version == 0:
            return {}
        path = self.path(client_id, version)
        try:
            # As bytes, since safetensors opens no path that is not UTF-8.
            state = dict(sorted(load(raw := path.read_bytes()).items()))
            header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
            intact = header.get("__metadata__", {}).get("crc32") == _checksum(state)
        except (FileNotFoundError, SafetensorError):
            intact = False
        if not intact:
            raise OSError(f"the client state {path} is missing or damaged")
        return state

    def save(self, client_id: int, version: int, state: Tensors) -> None:
        """Write a client's state with a checksum. The file appears only once it is complete.

        Args:
            client_id: The client's id.
            version: The round that produced the state.
            state: The tensors by name, on any device.
        """
        path = self.path(client_id, version)
        path.parent.mkdir(parents=True, exist_ok=True)
        own = {
            name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
            for name, tensor in state.items()
        }
        partial = path.with_suffix(".partial")
        partial.write_bytes(save(own, {"crc32": _checksum(own)}))
        if self._durable:
            sync(partial)
        partial.replace(path)
        # A new file or folder is durable only once its parent folder is synced too.
        for folder in path.absolute().parents[:3] if self._durable else ():
            sync(folder)

    def versions(self, client_id: int) -> list[int]:
        """Return the client's versions whose files exist and are intact, in ascending order."""
        found = []
        for path in (self.folder / str(client_id)).glob("*.safetensors"):
            with suppress(OSError, ValueError):
                self.load(client_id, int(path.stem))
                found.append(int(path.stem))
        return sorted(found)

    def sha256(self, client_id: int, version: int) -> str:
        """Return the hexadecimal SHA-256 of the names and values in that version of the state.

        Raises:
            OSError: If the file is missing or damaged.
        """
        digest = hashlib.sha256()
        for name, tensor in sorted(self.load(client_id, version).items()):
            digest.update(name.encode() + bytes_on_host(tensor))
        return digest.hexdigest()

    def prune(self, client_id: int, keep: Collection[int]) -> None:
        """Delete all of the client's versions but those in `keep`."""
        kept = {self.path(client_id, version) for version in keep}
        for path in (self.folder / str(client_id)).glob("*"):
            if path not in kept:
                path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _checksum(state: Tensors) -> str:
    crc = 0
    for name in sorted(state):
        crc = zlib.crc32(name.encode(), crc)
        crc = zlib.crc32(bytes_on_host(state[name]), crc)
    return str(crc)
