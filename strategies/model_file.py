"""One model for each client, kept in a file so that memory does not grow with their number."""

import os
import tempfile
import weakref
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

import torch

from clients.protocol import Tensors
from clients.vector import Part, StoredParts, Vector, bytes_of, changing

_BLOCK_BYTES = 2**24


class ModelFile:
    """Each model is the bytes of its tensors in their order, without the frozen ones.

    A strategy may keep one among its `remembered` attributes, and must then never write to it
    again. A checkpoint copies it.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor = file.fileno()
        weakref.finalize(self, file.close)

    @classmethod
    def new(cls, folder: Path | None = None) -> "ModelFile":
        """It has no name, and is gone once nothing refers to it, even after a kill."""
        return cls(tempfile.TemporaryFile(dir=folder))

    def write(self, client_id: int, model: Tensors) -> None:
        raw = memoryview(b"".join(map(bytes_of, changing(model).values())))
        end = (client_id + 1) * len(raw)
        while raw:  # A call may write only a part.
            raw = raw[os.pwrite(self._descriptor, raw, end - len(raw)) :]

    def read(self, client_id: int, like: Vector) -> Vector:
        """On the host. It is read whenever it is used, and takes no memory until then."""
        return Vector.over(like, StoredParts(partial(self._parts, client_id, like)), like.frozen)

    def blocks(self) -> Iterator[bytes]:
        for start in range(0, os.fstat(self._descriptor).st_size, _BLOCK_BYTES):
            yield os.pread(self._descriptor, _BLOCK_BYTES, start)

    def _parts(self, client_id: int, like: Vector) -> list[Part]:
        parts = [(packing, torch.zeros_like(flat, device="cpu")) for packing, flat in like.parts]
        model = Vector.over([name for name in like if name not in (like.frozen or ())], parts)
        start = client_id * sum(tensor.nbytes for tensor in model.values())
        for tensor in model.values():
            if os.preadv(self._descriptor, [bytes_of(tensor)], start) != tensor.nbytes:
                raise OSError(f"the stored model of client {client_id} is cut short")
            start += tensor.nbytes
        return parts
