"""CUDA graphs. A capture notes the GPU's operations and their addresses, and computes nothing.

A replay repeats only those operations. It runs none of the captured Python, so a number or an
address that a real graph would freeze is frozen here too.
"""

import weakref

import torch
from torch.utils._pytree import tree_map_only

from stand_in_gpu.state import (
    HOST,
    device,
    drawing_from,
    is_on_gpu,
    memory_of,
    refuse,
    tensors_among,
    thread,
    unobserved,
)
from stand_in_gpu.streams import announce_wait, current_stream


class Graph:
    def __init__(self):
        self._calls = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if current_stream() is device.default_stream:
            refuse("CUDA graphs must be captured on a non-default stream")
        self._calls, self._draws = [], False
        self._own = set()
        """The memory that the capture has allocated. The graph keeps that alive."""
        self._outside, self._written = weakref.WeakSet(), weakref.WeakSet()
        self._before = {}
        self._generator, self._generator_before = device.generator, device.generator.get_state()
        thread.capture = self

    def capture_end(self):
        thread.capture = None
        self._generator.set_state(self._generator_before)
        with unobserved():
            for memory, content in self._before.items():
                memory.copy_(content)
        self._before, self._outside_count = None, len(self._outside)

    def note(self, call, args, kwargs, written, draws):
        """The call is made, since the captured code needs results. `capture_end` undoes it."""
        if draws and not self._draws and device.first_draw_waits:
            announce_wait()
        self._draws |= draws
        with unobserved():
            given = {memory_of(tensor) for tensor in tensors_among([*args, *kwargs.values()])}
            for memory in set(written) - self._own - self._before.keys():
                self._before[memory] = memory.clone()
                self._written.add(memory)
            frozen_args, frozen_kwargs = tree_map_only(torch.Tensor, self._frozen, (args, kwargs))
            result = call(*args, **kwargs)
            fresh = [None if memory_of(t) in given else t for t in tensors_among([result])]
            self._own.update(memory_of(tensor) for tensor in fresh if tensor is not None)
            places = [None if tensor is None else self._frozen(tensor) for tensor in fresh]
        self._calls.append((call, frozen_args, frozen_kwargs, places, torch.is_grad_enabled()))
        return result

    def _frozen(self, tensor):
        """What a graph keeps of a tensor: a host number's value, and of any other the address."""
        memory = memory_of(tensor)
        if memory not in self._own:
            if not tensor.ndim and not is_on_gpu(tensor):
                return tensor.detach().clone()
            self._outside.add(memory)
            address = memory.data_ptr(), HOST, memory.nbytes()
            memory = torch._C._construct_storage_from_data_pointer(*address)
        form = tensor.storage_offset(), tensor.shape, tensor.stride()
        alias = torch.empty(0, dtype=tensor.dtype).set_(memory, *form)
        return alias.conj() if tensor.is_conj() else alias

    def replay(self):
        if self._calls is None:
            refuse("a graph is replayed without a capture, or after its reset")
        if len(self._outside) < self._outside_count:
            refuse("a graph is replayed on memory that has been freed")
        stream = current_stream()
        for memory in self._outside:
            stream.require_ready(memory, "a replay")
        with unobserved(), drawing_from(self._generator):
            for call, args, kwargs, places, with_gradients in self._calls:
                # The CPU's LSTM keeps what its backward pass needs only in that mode.
                with torch.set_grad_enabled(with_gradients):
                    results = tensors_among([call(*args, **kwargs)])
                for place, result in zip(places, results, strict=True):
                    if place is not None:
                        place.copy_(result)
        stream.issue([*self._written, *self._own])

    def reset(self):
        self._calls = None
