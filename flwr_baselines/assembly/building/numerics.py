"""Sets the process-wide switches that decide a GPU's exact results: TF32 and determinism.

A run sets them itself, whatever values the caller had.
"""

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
    """Whether the switches matter on this device. A CPU's kernels are deterministic anyway."""
    return device.type == "cuda"


def apply(device: torch.device, tf32: bool, deterministic: bool) -> None:
    """Sets the switches. Matrix products stay in full float32, as is PyTorch's default."""
    if governs(device):
        for (owner, name), value in zip(_SWITCHES, (False, tf32, False), strict=True):
            setattr(owner, name, value)
        torch.use_deterministic_algorithms(deterministic)
        # Deterministic mode also fills every new tensor. That is needless, because nothing here
        # reads a tensor before writing it.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


@contextmanager
def restored(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        if governs(device):
            filling = torch.utils.deterministic, "fill_uninitialized_memory"
            for owner, name in (*_SWITCHES, filling):
                # Torch refuses to report a value if the caller has used the newer `fp32_precision`.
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
    """Handles an operation without a deterministic implementation that turns up mid-run.

    The check at the start only tries the clients' steps, so it can miss such an operation. Torch's
    warn-only mode is no solution, since it also switches off deterministic attention.
    """

    required: bool
    """Whether `runtime.deterministic` is true, rather than auto."""
    on_giving_way: Callable[[], None] = lambda: None

    def attempt(self, work: Callable[[], T], undo: Callable[[], None] = lambda: None) -> T:
        """Returns `work()`, retrying without determinism if an operation cannot provide it.

        `undo()` is called before the retry. If determinism is `required`, raises `RunError`
        instead.
        """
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
