"""Recording repeated work as CUDA graphs, so that one launch replaces hundreds.

A graph replays kernels on fixed addresses, and runs no Python. So whatever differs between calls
must first be copied into static tensors, whose addresses never change.
"""

import random
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from clients.engine.streams import Stream, Work
from clients.vector import Tensors, Vector, as_vector, copy_into, make_views

T = TypeVar("T")

# A client's last batch is often smaller than the others, and each batch size needs its own graph. A
# lane records up to this many such graphs. Other sizes run without a graph.
MOST_OPTIONAL_GRAPHS = 8


class Unreplayable(RuntimeError):
    """A replay would not compute what the Python does."""


class Graphs:
    """The CUDA graphs of one lane. Unless `enabled`, the work runs as ordinary Python each time."""

    def __init__(
        self, stream: Stream, model: nn.Module, enabled: bool, before_python: Work
    ) -> None:
        self.stream, self._model, self.enabled = stream, model, enabled
        self.before_python = before_python
        self._graphs: dict[Hashable, tuple[Work, list[Tensor], Any]] = {}
        self._warm: set[Hashable] = set()
        self._have_waited: set[Hashable] = set()
        self._optional = 0

    def run(
        self, key: Hashable, work: Callable[..., T], *inputs: Tensor, optional: bool = False
    ) -> T:
        """Return `work(*inputs)`, by replaying a graph if there is one for this key.

        A tensor in the result is valid only until this lane runs its next graph. The first call
        under a key is an ordinary one. It is also the warm-up that capture needs, in which
        libraries choose their kernels and make this thread's handles.
        """
        if not self.enabled:
            self.before_python()
            return work(*inputs)
        key = key, *map(form_of, inputs)
        if key not in self._graphs:
            self.before_python()
            caller = key, threading.get_ident()
            if caller not in self._warm or (optional and self._optional == MOST_OPTIONAL_GRAPHS):
                return self._warm_up(caller, partial(work, *inputs))
            self._graphs[key] = self._record(work, [each.clone() for each in inputs])
            self._optional += optional
        replay, static, result = self._graphs[key]
        for target, given in zip(static, inputs, strict=True):
            target.copy_(given)
        replay()
        found: T = result
        return found

    def release(self) -> None:
        self.stream.release()
        self._graphs, self._warm, self._have_waited, self._optional = {}, set(), set(), 0

    def _warm_up(self, caller: Hashable, work: Callable[[], T]) -> T:
        """Run the work without a graph, and check that it does not wait for the device.

        A wait during a capture would spoil the capture for good, so it must be found here. One wait
        is allowed, since a first call may put a constant on the device. The capture itself is not
        watched: from torch 2.14 on, its first random draw waits, and does no harm.
        """
        outcome, has_waited = self.stream.watch_for_waits(work)
        if has_waited and caller in self._have_waited:
            raise Unreplayable("a step waits for the device, as it does to read a value back")
        (self._have_waited if has_waited else self._warm).add(caller)
        return outcome

    def _record(self, work: Callable[..., Any], static: list[Tensor]) -> tuple[Work, Any, Any]:
        results: list[Any] = []
        before = self._host_state()
        replay = self.stream.record(lambda: results.append(work(*static)))
        if changed := [what for what, now in self._host_state().items() if now != before.get(what)]:
            raise Unreplayable(f"a step changes {changed[0]}, which a graph cannot")
        return replay, static, results[0]

    def _host_state(self) -> dict[str, Any]:
        _, words, *position = np.random.get_state()
        return {
            "Python's random generator": random.getstate(),
            "NumPy's random generator": (np.asarray(words).tobytes(), position),
            "torch's generator on the host": torch.get_rng_state().numpy().tobytes(),
            **{
                f"the attribute {f'{path}.{name}'.lstrip('.')}": value
                for path, layer in self._model.named_modules()
                for name, value in vars(layer).items()
                if isinstance(value, int | float | str)
            },
        }


class StaticTensors:
    """Tensors at fixed addresses for graphs to read, with one set for each kind and shapes."""

    def __init__(self) -> None:
        self._static: dict[Hashable, Tensors] = {}

    def take(self, kind: str, tensors: Mapping[str, Tensor]) -> tuple[Hashable, Tensors]:
        """A key that identifies the static set, and that set, filled with the tensors' values."""
        if packed := as_vector(tensors):
            key: Hashable = kind, packed_form(packed)
        else:
            key = kind, *((name, form_of(tensor)) for name, tensor in tensors.items())
        if (static := self._static.get(key)) is None:
            static = self._static[key] = (
                make_views(packed.map(Tensor.clone))
                if packed
                else {name: tensor.detach().clone() for name, tensor in tensors.items()}
            )
        elif isinstance(static, Vector) and packed and static is not tensors:
            for (_, target), (_, flat) in zip(static.parts, packed.parts, strict=True):
                target.copy_(flat)
        elif static is not tensors:
            copy_into(static, dict(tensors))
        return key, static


def packed_form(vector: Vector) -> Hashable:
    return id(vector.frozen), *((packing, flat.dtype) for packing, flat in vector.parts)


def form_of(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype


def versions(groups: Sequence[Mapping[str, Tensor]]) -> list[int]:
    """Return the tensors' version counters, which rise whenever a tensor is written to."""
    return [tensor._version for group in groups for tensor in group.values()]
