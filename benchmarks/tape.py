"""A CPU's stand-in for CUDA graphs, for the tests and for counting operations.

Like a graph, a tape notes operations and the memory that they touch, once, and then repeats only
those. No Python runs in a replay, so a number or an address that capture would freeze is frozen
here too. It knows nothing of streams, and so cannot find a race between them.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from clients import vector
from clients.engine import streams

aten = torch.ops.aten
_TO_THE_HOST = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.cpu)


class CaptureRefused(RuntimeError):
    """Real capture would fail here."""


class _NoReads(TorchFunctionMode):
    """These never reach the dispatcher on a CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TO_THE_HOST:
            raise CaptureRefused(f"{func.__name__} reads a value back during capture")
        return func(*args, **kwargs or {})


class Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Callable[..., Any], Any, Any, list[Any]]] = []
        self._earlier: dict[int, tuple[Tensor, Tensor] | None] = {}
        self._from_the_host: dict[int, Tensor] = {}

    def record(self, work: streams.Work) -> None:
        """Capture computes nothing, so what the work has done to earlier tensors is undone."""
        generator = torch.get_rng_state()
        try:
            with self, _NoReads(), self._noting_triton():
                work()
        finally:
            with _disable_current_modes():
                torch.set_rng_state(generator)
                for memory, before in filter(None, self._earlier.values()):
                    if not torch.equal(memory, before):
                        memory.copy_(before)
            self._earlier.clear()

    def replay(self) -> None:
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            for call, args, kwargs, places in self._calls:
                for place, result in zip(places, tree_leaves(call(*args, **kwargs)), strict=False):
                    if place is not None and place.data_ptr() != result.data_ptr():
                        place.copy_(result)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.lift_fresh.default:
            self._from_the_host[_address(args[0])] = args[0]
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs or {})
        if _waits(func, args):
            raise CaptureRefused(f"{func} reads a value back during capture")
        return self._noted(func, *args, **kwargs or {})

    def _noted(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for tensor in _tensors((args, kwargs)):
            if tensor.ndim and _address(tensor) in self._from_the_host:
                raise CaptureRefused("a tensor is copied from the host during capture")
            if _address(tensor) not in self._earlier:
                memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
                self._earlier[_address(tensor)] = memory, memory.clone()
        fixed = tree_map_only(Tensor, _same_memory, (args, kwargs))
        results = call(*args, **kwargs)
        for tensor in _tensors(results):
            self._earlier.setdefault(_address(tensor), None)
        places = [_same_memory(r) if isinstance(r, Tensor) else None for r in tree_leaves(results)]
        self._calls.append((call, fixed[0], fixed[1], places))
        return results

    @contextmanager
    def _noting_triton(self) -> Iterator[None]:
        """A kernel that Triton interprets passes the dispatcher by."""
        interpreter: Any = sys.modules.get("triton.runtime.interpreter")
        if interpreter is None:
            yield
            return
        run = interpreter.InterpretedFunction.run

        def launch(*args: Any, **kwargs: Any) -> None:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                self._noted(run, *args, **kwargs)

        with patch.object(interpreter.InterpretedFunction, "run", launch):
            yield


class TapeStream(streams.Stream):
    def __init__(self) -> None:
        self.tapes: list[Tape] = []
        self.replays = 0

    def record(self, work: streams.Work) -> streams.Work:
        self.tapes.append(tape := Tape())
        tape.record(work)
        return partial(self._replay, tape)

    def release(self) -> None:
        self.tapes.clear()

    def _replay(self, tape: Tape) -> None:
        if not any(tape is kept for kept in self.tapes):
            raise RuntimeError("a graph is replayed after its release")
        self.replays += 1
        tape.replay()


@contextmanager
def as_on_a_gpu() -> Iterator[list[TapeStream]]:
    """Meanwhile this process takes the paths of a GPU. Yields the streams that it opens."""
    opened: list[TapeStream] = []

    def open_stream(device: torch.device, on_trial: bool) -> streams.Stream:
        opened.append(TapeStream())
        return opened[-1]

    with ExitStack() as stack:
        stack.enter_context(patch.object(streams, "open_stream", open_stream))
        stack.enter_context(patch.object(streams, "has_graphs", lambda device: True))
        # Only a CPU cuts its vectors into blocks.
        stack.enter_context(patch.object(vector, "_CPU_BLOCK", sys.maxsize))
        yield opened


def _waits(func: Any, args: Any) -> bool:
    """Whether the host needs a value, or a shape that depends on values."""
    if func in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
        return any(index.dtype == torch.bool for index in _tensors(args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _same_memory(tensor: Tensor) -> Tensor:
    """It stays on these bytes, whatever becomes of the Python object."""
    form = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage(), *form)
