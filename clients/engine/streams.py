"""A lane's queue of work on its device. All of the lanes' CUDA calls are in this file."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch

T = TypeVar("T")
Work = Callable[[], None]


class Stream:
    """A lane's queue of work. This base class is for a CPU, where work is done at once."""

    def fork(self) -> None:
        """Make later work on this stream wait for all work that the caller has issued so far."""

    def join(self) -> None:
        """Make the caller's later work wait for this stream's work, without blocking the host."""

    def __enter__(self) -> None:
        """Issue work on this stream inside `with stream:`. Use it between `fork` and `join`."""

    def __exit__(self, *error: object) -> None:
        pass

    def watch_for_waits(self, work: Callable[[], T]) -> tuple[T, bool]:
        """The work's result, and whether the host was seen to wait for the device meanwhile."""
        return work(), False

    def record(self, work: Work) -> Work:
        """Record the work without computing it, and return a function that replays it."""
        raise NotImplementedError("only a GPU has graphs")

    def release(self) -> None:
        """Drop all that has been recorded."""


class CudaStream(Stream):
    """A GPU stream. It watches for waits only if `on_trial`, in the check at the start of a run.

    torch's switch for that affects the whole process, and later a thread writes checkpoints.
    """

    def __init__(self, device: torch.device, on_trial: bool) -> None:
        self._device, self._on_trial = device, on_trial
        self._stream = torch.cuda.Stream(device)
        self._default_generator = torch.cuda.default_generators[self._stream.device.index]
        # Graphs that shared a generator's state would race for the seed that it keeps on the GPU.
        self._generator = self._default_generator.clone_state()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def fork(self) -> None:
        self._callers_stream = torch.cuda.current_stream(self._device)
        self._callers_generator = self._default_generator.graphsafe_get_state()
        self._stream.wait_stream(self._callers_stream)

    def join(self) -> None:
        self._callers_stream.wait_stream(self._stream)

    def __enter__(self) -> None:
        # Lanes take turns step by step, and `torch.cuda.stream` would cost more than a replay.
        self._default_generator.graphsafe_set_state(self._generator)
        torch.cuda.set_stream(self._stream)

    def __exit__(self, *error: object) -> None:
        torch.cuda.set_stream(self._callers_stream)
        self._default_generator.graphsafe_set_state(self._callers_generator)

    def watch_for_waits(self, work: Callable[[], T]) -> tuple[T, bool]:
        if not self._on_trial:
            return work(), False
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                outcome = work()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return outcome, any("called a synchronizing" in str(each.message) for each in caught)

    def record(self, work: Work) -> Work:
        # One stream's graphs never run at once, so they can share their memory.
        if not self._graphs:
            self._pool = torch.cuda.graph_pool_handle()
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        # `torch.cuda.graph` would wait for every lane, and empty the allocator's cache.
        with _uncollected():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            except BaseException:
                with suppress(RuntimeError):  # The first error is the one to tell.
                    graph.capture_end()
                raise
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                graph.capture_end()
        return graph.replay

    def release(self) -> None:
        """Free all graphs at once. Freeing one can free the cuBLAS workspace that others use."""
        if self._graphs:
            self._stream.synchronize()
        while self._graphs:
            self._graphs.pop().reset()


def open_stream(device: torch.device, on_trial: bool) -> Stream:
    return CudaStream(device, on_trial) if device.type == "cuda" else Stream()


@contextmanager
def _uncollected() -> Iterator[None]:
    """Pause the garbage collector, because freeing a graph during a capture spoils the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
