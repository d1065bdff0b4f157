"""Telling a client's fault from a fault of the machine, and describing an error in one line."""

import os
import traceback
from pathlib import Path

import torch

_OURS = Path(__file__).parents[1]
_FOLDERS = Path(torch.__file__).parent, _OURS / "clients", _OURS / "flwr_baselines"
_PLUMBING = tuple(f"{folder}{os.sep}" for folder in _FOLDERS)


class NoKernel(RuntimeError):
    """A CPU kernel cannot be compiled or loaded on this machine."""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out. torch has an exception type for that only on a GPU."""
    on_host = type(error) is RuntimeError and "DefaultCPUAllocator: " in str(error)
    return on_host or isinstance(error, MemoryError | torch.OutOfMemoryError)


def is_machine_fault(error: BaseException) -> bool:
    """Whether the machine caused the error, rather than the client.

    Such an error must not count as the client's failure, because leaving the client out would
    change the result.
    """
    if is_out_of_memory(error) or isinstance(error, NoKernel):
        return True
    return isinstance(error, RuntimeError) and lacking_determinism(str(error)) is not None


def lacking_determinism(message: str) -> str | None:
    """The operation that torch's strict mode has refused, if that is what the message says."""
    start, found, _ = message.partition(" does not have a deterministic implementation")
    return start.rpartition("Error: ")[2] if found else None


def describe_error(error: BaseException) -> str:
    """Describe an error in one line, with the innermost place outside torch and this framework.

    If there is no such place, it gives the innermost place of all.
    """
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if not f.filename.startswith(_PLUMBING)), frames[-1])
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}:{frame.lineno})"
