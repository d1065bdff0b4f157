"""The process-wide switches that decide a GPU's bits. A run sets them, whatever the caller had."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch.backends import cuda, cudnn

_SWITCHES = [(cudnn, "benchmark"), (cudnn, "allow_tf32"), (cuda.matmul, "allow_tf32")]


def governs(device: torch.device) -> bool:
    """A CPU's kernels repeat as they are."""
    return device.type == "cuda"


def apply(device: torch.device, tf32: bool, deterministic: bool) -> None:
    """Matrix products stay in full float32, as they do in PyTorch by default."""
    if governs(device):
        for (owner, name), value in zip(_SWITCHES, (False, tf32, False), strict=True):
            setattr(owner, name, value)
        torch.use_deterministic_algorithms(deterministic)
        # That mode also fills every new tensor, which nothing here reads before writing.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


@contextmanager
def restored(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        if governs(device):
            filling = torch.utils.deterministic, "fill_uninitialized_memory"
            for owner, name in (*_SWITCHES, filling):
                # Torch refuses to tell if the caller has used its newer `fp32_precision`.
                with suppress(RuntimeError):
                    stack.callback(setattr, owner, name, getattr(owner, name))
            stack.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
        yield


def lacking_determinism(message: str) -> str | None:
    """The operation that strict mode has refused, if that is what the message says."""
    start, found, _ = message.partition(" does not have a deterministic implementation")
    return start.rpartition("Error: ")[2] if found else None
