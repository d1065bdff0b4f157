"""Large linear layers on oneDNN, which PyTorch uses for convolutions but not for these.

With a small batch such a layer is bound by memory. On an AMD EPYC with AVX-512, oneDNN's three
products take half as long as MKL's; on one without, longer. The choice follows from the
processor, so runs still repeat.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.steps.swap import swap

# Below this, the detour through Python costs more than it saves.
_LEAST_WEIGHTS = 2**18


def gains_from_onednn(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"


def route_wide_layers(model: nn.Module, sequences_too: bool = False) -> None:
    """Make the model's large linear layers use oneDNN, on sequences only if `sequences_too`.

    Older runs computed sequences with MKL, and their results must stay the same to the last bit.
    """
    forward = _forward_of_sequences if sequences_too else _forward
    if hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        linear = [layer for layer in model.modules() if type(layer) is nn.Linear]
        swap({layer: forward for layer in linear if layer.weight.numel() >= _LEAST_WEIGHTS})


def _forward_of_sequences(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return _forward(layer, inputs.reshape(-1, inputs.shape[-1])).view(*inputs.shape[:-1], -1)


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    plain = inputs.is_cpu and inputs.dtype == torch.float32 and inputs.ndim == 2
    if not plain or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
        return functional.linear(inputs, layer.weight, layer.bias)
    outputs: Tensor = _Product.apply(inputs, layer.weight)
    return outputs if layer.bias is None else outputs + layer.bias


class _Product(torch.autograd.Function):
    """inputs · weightᵀ. Its gradients are such products too, so they have gradients as well."""

    generate_vmap_rule = True

    @staticmethod
    def forward(inputs: Tensor, weight: Tensor) -> Any:
        return torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, None, "none", [], "")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        inputs, weight = ctx.saved_tensors
        of_inputs, of_weight = ctx.needs_input_grad
        # `apply` inspects the signature each time, and only a second derivative needs it.
        product = _Product.apply if torch.is_grad_enabled() else _Product.forward
        return (
            product(gradient, weight.T) if of_inputs else None,
            product(gradient.T, inputs.contiguous().T) if of_weight else None,
        )
