"""Putting the stand-in in the place of `torch.cuda`, and of what else asks for the GPU."""

import importlib.util
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch

from stand_in_gpu.functions import Functions, synchronize
from stand_in_gpu.graphs import Graph
from stand_in_gpu.operations import Operations, as_a_kernel
from stand_in_gpu.state import (
    Device,
    GpuGenerator,
    HostGenerator,
    device,
    is_on_gpu,
    meanwhile,
    thread,
)
from stand_in_gpu.streams import Stream, current_stream

_SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}


@contextmanager
def installed(memory=80 * 2**30, first_draw_waits=True):
    """For this thread and those that it starts. Yields the list of all refusals meanwhile.

    `memory` is what the GPU claims to have. A capture's first draw waits from torch 2.14 on.
    """
    vars(device).update(vars(Device(Stream(), first_draw_waits=first_draw_waits)))
    # On import, these keep some of torch.cuda's functions, which must be the real ones.
    importlib.import_module("torch._dynamo")
    wrapped = list(_wrapped_functions())
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **_facts(memory), **_behaviour()))
        for owner, name, wrap in wrapped:
            stack.enter_context(patch.object(owner, name, wrap(getattr(owner, name))))
        stack.enter_context(patch.object(torch, "Generator", _Generator))
        stack.enter_context(patch.object(torch, "_cudnn_rnn_flatten_weight", _flatten_weights))
        stack.enter_context(patch.object(torch.backends.cudnn, "is_acceptable", is_on_gpu))
        with meanwhile(stream=None, capture=None), Functions(), Operations():
            yield device.refusals


def _facts(memory):
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "Stand-in GPU",
        "get_device_capability": (9, 0),
        "get_arch_list": ["sm_90"],
        "get_device_properties": SimpleNamespace(total_memory=memory, major=9, minor=0),
        "is_bf16_supported": True,
        "mem_get_info": (memory, memory),
        "memory_reserved": 0,
        "device": nullcontext(),
        "device_of": nullcontext(),
        **dict.fromkeys(("_lazy_init", "set_device", "empty_cache", "graph_pool_handle")),
    }
    return {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}


def _behaviour():
    def seed(number):
        device.generator.manual_seed(number)

    def set_sync_debug_mode(mode):
        device.sync_debug_mode = _SYNC_DEBUG_MODES.get(mode, mode)

    default_generator = SimpleNamespace(
        clone_state=lambda: device.generator.clone_state(),
        graphsafe_get_state=lambda: device.generator,
        graphsafe_set_state=lambda state: setattr(device, "generator", state),
    )
    return {
        "Stream": Stream,
        "current_stream": current_stream,
        "set_stream": lambda stream: setattr(thread, "stream", stream),
        "stream": lambda stream: meanwhile(stream=stream),
        "synchronize": synchronize,
        "get_sync_debug_mode": lambda: device.sync_debug_mode,
        "set_sync_debug_mode": set_sync_debug_mode,
        "CUDAGraph": Graph,
        "is_current_stream_capturing": lambda: thread.capture is not None,
        "default_generators": (default_generator,),
        "manual_seed": seed,
        "manual_seed_all": seed,
        "get_rng_state": lambda *_: device.generator.get_state(),
        "set_rng_state": lambda state, *_: device.generator.set_state(state),
    }


def _wrapped_functions():
    """Each one's owner and name, and what makes its replacement from the original."""
    yield threading.Thread, "start", _with_the_stand_in
    yield torch.autocast, "__init__", _on_the_cpu
    yield torch, "is_autocast_enabled", lambda is_enabled: lambda *_: is_enabled("cpu")
    yield torch._C, "_group_tensors_by_device_and_dtype", _grouped_by_claimed_device
    if importlib.util.find_spec("triton"):
        from triton.runtime.interpreter import InterpretedFunction

        yield InterpretedFunction, "run", as_a_kernel


def _with_the_stand_in(start):
    def start_with_modes(new):
        run = new.run

        def run_with_modes():
            with Functions(), Operations():
                run()

        new.run = run_with_modes
        start(new)

    return start_with_modes


def _on_the_cpu(init):
    return lambda self, device_type, *args, **kwargs: init(self, "cpu", *args, **kwargs)


def _grouped_by_claimed_device(group):
    """torch's optimisers ask C++ where their tensors are."""

    def grouped(lists, *options):
        return {
            (lists[0][0].device, dtype): own for (_, dtype), own in group(lists, *options).items()
        }

    return grouped


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, HostGenerator)


class _Generator(metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        return GpuGenerator() if str(device).startswith("cuda") else HostGenerator()


def _flatten_weights(weights, *layout):
    """cuDNN moves all weights of a recurrent layer into one buffer."""
    buffer, start = torch.cat([weight.reshape(-1) for weight in weights]), 0
    for weight in weights:
        weight.set_(buffer[start : start + weight.numel()].view(weight.shape))
        start += weight.numel()
