"""The stand-in below autograd: it sees every operation, checks it, and places its results."""

from contextlib import nullcontext
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from stand_in_gpu import rules
from stand_in_gpu.state import (
    device,
    drawing_from,
    is_on_gpu,
    memory_of,
    refuse,
    tensors_among,
    thread,
    unobserved,
)
from stand_in_gpu.streams import current_stream


class Operations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Else torch wraps each call, which doubles the stand-in's cost.

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name, only_views, reads_values, written_places = _describe(operation)
        if only_views:
            return operation(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            given = tensors_among([*args, *kwargs.values()])
            read, stream = given if reads_values else [], current_stream()
            for tensor in read:
                stream.require_ready(memory_of(tensor), operation)
            there = any(map(is_on_gpu, given)) if given else thread.makes_on_gpu
            if not reads_values and thread.moves_to_gpu is not None:
                there = thread.moves_to_gpu
            elif name == "_to_copy" and thread.moves_to_gpu is not None:
                return _moved(operation, args, kwargs)
            if not there:
                return operation(*args, **kwargs)
            places = (args[i] if i < len(args) else kwargs.get(key) for i, key in written_places)
            written = tensors_among(places)
            if read:
                rules.check(operation, name, args, read, written)
            if rules.makes_the_host_wait(operation, name, args, read):
                stream.synchronize()
            draws = torch.Tag.nondeterministic_seeded in operation.tags
            return _on_the_gpu(operation, args, kwargs, given, written, draws)


@cache
def _describe(operation):
    name, arguments = operation._opname.rstrip("_"), operation._schema.arguments
    only_views = operation.is_view or torch.Tag.inplace_view in operation.tags
    reads_values = not (name.endswith("_like") or name.startswith("new_"))
    written_places = [
        (position, each.name)
        for position, each in enumerate(arguments)
        # Batch norm writes to its statistics without declaring it.
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
    ]
    return name, only_views, reads_values, written_places


def _on_the_gpu(call, args, kwargs, given, written, draws):
    changed = [memory_of(tensor) for tensor in written]
    draws = draws and kwargs.get("generator") is None
    with drawing_from(device.generator) if draws else nullcontext():
        if thread.capture is None:
            result = call(*args, **kwargs)
        else:
            result = thread.capture.note(call, args, kwargs, changed, draws)
    known = [memory_of(tensor) for tensor in given]
    for tensor in tensors_among([result]):
        if (memory := memory_of(tensor)) not in known:
            memory.on_gpu = True
            changed.append(memory)
    if thread.capture is None:
        current_stream().issue(memory for memory in changed if getattr(memory, "on_gpu", False))
    return result


def _moved(operation, args, kwargs):
    """A copy from the host to the GPU, or back."""
    stream, is_blocking = current_stream(), not kwargs.get("non_blocking")
    if is_blocking:
        stream.synchronize()
    if thread.moves_to_gpu:
        return _on_the_gpu(operation, args, kwargs, args[:1], [], draws=False)
    if thread.capture is not None:
        refuse("the stand-in cannot capture a copy to the host")
    result = operation(*args, **kwargs)
    if not is_blocking:
        stream.issue([])
        stream.deliver_later(memory_of(result))
    return result


def as_a_kernel(launch):
    """For a kernel that Triton interprets, which passes torch's dispatcher by."""

    def launch_on_the_stand_in(*args, **kwargs):
        with unobserved():
            given = tensors_among([*args, *kwargs.values()])
            if not all(map(is_on_gpu, given)):
                refuse("a Triton kernel is given a tensor on the host", ValueError)
            for tensor in given:
                current_stream().require_ready(memory_of(tensor), "a Triton kernel")
            return _on_the_gpu(launch, args, kwargs, given, given, draws=False)

    return launch_on_the_stand_in
