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
    """A file that holds one model per client, so that memory does not grow with their number.

    Make one with `new`. Each model is stored as the bytes of its tensors, in order and without the
    frozen tensors. All models in a file must have the same shapes and dtypes.

    A strategy may keep a `ModelFile` among its `remembered` attributes, and each checkpoint then
    copies the file. From then on, the strategy must never write to that file again.

    Args:
        file: An open binary file. It is closed when this object is garbage-collected.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor = file.fileno()
        weakref.finalize(self, file.close)

    @classmethod
    def new(cls, folder: Path | None = None) -> "ModelFile":
        """Create an empty temporary file for models.

        The file has no name. It disappears once nothing refers to it, even if the process is
        killed.

        Args:
            folder: Where to create it, usually the strategy's `scratch_folder`. None stands for the
                system's temporary folder.
        """
        return cls(tempfile.TemporaryFile(dir=folder))

    def write(self, client_id: int, model: Tensors) -> None:
        """Store a client's model, in place of any earlier model of that client.

        Args:
            client_id: The client's id, which decides the position in the file.
            model: The tensors to store. Frozen tensors are skipped.
        """
        raw = memoryview(b"".join(map(bytes_of, changing(model).values())))
        end = (client_id + 1) * len(raw)
        while raw:  # A call may write only a part.
            raw = raw[os.pwrite(self._descriptor, raw, end - len(raw)) :]

    def read(self, client_id: int, like: Vector) -> Vector:
        """Return a client's stored model, on the CPU.

        The result is lazy. It reads the file whenever it is used, and takes no memory until then.

        Args:
            client_id: A client whose model has been written.
            like: A model with the same names, shapes and dtypes. It also supplies the frozen
                tensors.
        """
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
