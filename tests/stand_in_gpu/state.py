"""Where a tensor claims to be, and what the stand-in is doing at the moment."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch._C import _functorch
from torch.utils._python_dispatch import _disable_current_modes

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
HostGenerator = torch.Generator


class GpuGenerator(HostGenerator):
    device = GPU


@dataclass
class Device:
    """What all threads share."""

    default_stream: object = None
    generator: torch.Generator = field(default_factory=HostGenerator)
    """The state that draws on the GPU come from, unless they name a generator."""
    sync_debug_mode: int = 0
    first_draw_waits: bool = True
    """As in torch 2.14, where a capture's first random draw waits for the default stream."""
    refusals: list[str] = field(default_factory=list)
    """All that has been raised, since the code under test may swallow an error."""


class ThisThread(threading.local):
    stream = None
    """None for the default stream."""
    capture = None
    makes_on_gpu = False
    """Where a tensor goes that the present call makes from nothing."""
    moves_to_gpu = None
    """Not None while a tensor is copied between the host and the GPU."""


device, thread = Device(), ThisThread()


@contextmanager
def meanwhile(**values):
    before = {name: getattr(thread, name) for name in values}
    vars(thread).update(values)
    try:
        yield
    finally:
        vars(thread).update(before)


@contextmanager
def unobserved():
    """Meanwhile torch works as if there were no stand-in."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextmanager
def drawing_from(generator):
    """The CPU's kernels draw from the host's generator, so it is lent the GPU's state."""
    hosts = torch.default_generator.get_state()
    torch.default_generator.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(hosts)


def refuse(message, kind=RuntimeError):
    device.refusals.append(message)
    raise kind(message)


def memory_of(tensor):
    """Its storage. The stand-in's notes are attributes of that, so all views share them."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def is_on_gpu(tensor):
    return getattr(memory_of(tensor), "on_gpu", False)


def tensors_among(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_among(value)
    return found
