"""The stand-in above autograd: it answers `.device`, and takes in `.to` and `device=`."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stand_in_gpu.state import (
    GPU,
    HOST,
    GpuGenerator,
    is_on_gpu,
    meanwhile,
    memory_of,
    refuse,
    tensors_among,
    thread,
    unobserved,
)
from stand_in_gpu.streams import current_stream

_ANSWERS_ON_THE_GPU = {"device": GPU, "is_cuda": True, "is_cpu": False}
_FROM_DATA = ("tensor", "as_tensor", "asarray")
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


class Functions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            answer = _ANSWERS_ON_THE_GPU.get(getattr(function.__self__, "__name__", ""))
            return answer if answer is not None and is_on_gpu(args[0]) else function(*args)
        if function is torch.device or name == "_parse_to":
            return function(*args, **kwargs)
        there = any(map(is_on_gpu, tensors_among([*args, *kwargs.values()])))
        match name:
            case "to" | "cuda" | "cpu" | "type_as":
                return _to(name, args[0], args[1:], kwargs)
            case "numpy" | "__array__" | "pin_memory" if there:
                refuse(f"a cuda:0 tensor has no {name}. Use Tensor.cpu() first.", TypeError)
            case "pin_memory":
                return args[0].clone()
            case "tolist":
                return _placed(args[0].detach(), to_gpu=False, copy=True).tolist()
            case "__deepcopy__" if there:
                with unobserved():
                    memory_of(copied := function(*args, **kwargs)).on_gpu = True
                return copied
            case "new_tensor":
                place = {"device": GPU if there else HOST, "dtype": args[0].dtype}
                return _from_data(torch.tensor, args[1:], place | kwargs)
        if (wanted := kwargs.get("device")) is not None and str(wanted) != "meta":
            if name in _FROM_DATA:
                return _from_data(function, args, kwargs)
            there, kwargs["device"] = _names_the_gpu(wanted), HOST
            with meanwhile(moves_to_gpu=there):
                return _call(function, name, args, kwargs, there)
        return _call(function, name, args, kwargs, there)


def _call(function, name, args, kwargs, there):
    generator = kwargs.get("generator")
    if generator is not None and isinstance(generator, GpuGenerator) != there:
        refuse(f"Expected a '{'cuda' if there else 'cpu'}' device type for generator in {name}")
    before, thread.makes_on_gpu = thread.makes_on_gpu, there
    try:
        result = function(*args, **kwargs)
    finally:
        thread.makes_on_gpu = before
    if there and name in _RECURRENT and result[0].requires_grad:
        _, is_training, *_ = (each for each in args if isinstance(each, bool))
        if not is_training:
            message = "cudnn RNN backward can only be called in training mode"
            result[0].register_hook(lambda gradient: refuse(message))
    return result


def _names_the_gpu(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def _from_data(function, args, kwargs):
    """The tensor is made where its data is, and then moved."""
    to_gpu, learns = _names_the_gpu(kwargs.pop("device")), kwargs.pop("requires_grad", False)
    with meanwhile(makes_on_gpu=False):
        made = _placed(function(*args, **kwargs), to_gpu)
    return made.requires_grad_() if learns else made


def _to(name, tensor, args, kwargs):
    form = {key: kwargs.pop(key) for key in ("copy", "memory_format") if key in kwargs}
    device, dtype, later = name, None, kwargs.get("non_blocking", False)
    if args and isinstance(args[0], Tensor):
        device, dtype = GPU if is_on_gpu(args[0]) else HOST, args[0].dtype
    elif name == "to":
        device, dtype, later, _ = torch._C._nn._parse_to(*args, **kwargs)
    if str(device) == "meta":
        return tensor.to("meta", dtype)
    to_gpu = is_on_gpu(tensor) if device is None else _names_the_gpu(device)
    return _placed(tensor, to_gpu, dtype=dtype, non_blocking=later, **form)


def _placed(tensor, to_gpu, **form):
    if is_on_gpu(tensor) == to_gpu:
        return tensor.to(**form)
    with meanwhile(moves_to_gpu=to_gpu):
        moved = tensor.to(**form | {"copy": True})
    if moved.grad_fn is not None:  # The gradient goes back the same way.
        moved.register_hook(lambda gradient: _placed(gradient, not to_gpu))
    return moved


def synchronize(device=None):
    current_stream().synchronize()
