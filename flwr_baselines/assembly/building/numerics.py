"""The process-wide switches that decide a GPU's bits. A run sets them, whatever the caller had."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch.backends import cuda, cudnn

from clients.faults import lacking_determinism
from flwr_baselines.errors import RunError

_log = logging.getLogger(__name__)

T = TypeVar("T")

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


@dataclass(frozen=True)
class Determinism:
    """What follows when an operation without a deterministic form turns up during a run.

    The check at the start only tries the clients' steps. torch's mode that merely warns is no way
    out, since it also switches off the deterministic form of attention.
    """

    required: bool
    """That `runtime.deterministic` is true, and not auto."""
    on_giving_way: Callable[[], None] = lambda: None

    def attempt(self, work: Callable[[], T], undo: Callable[[], None] = lambda: None) -> T:
        """`work()`. After such an operation it is undone, and done again with any kernels."""
        try:
            return work()
        except RuntimeError as error:
            if (operation := lacking_determinism(str(error))) is None:
                raise
            problem = f"it uses {operation}, which has no deterministic form on a GPU"
            if self.required:
                advice = "set runtime.deterministic to auto to go on without"
                raise RunError(f"this run cannot repeat: {problem}; {advice}") from error
        _log.warning("This run will not repeat bit for bit: %s.", problem)
        torch.use_deterministic_algorithms(False)
        self.on_giving_way()
        undo()
        return work()
