"""A wide 3×3 convolution of stride 1 and padding 1, as a CPU kernel.

winograd.c needs a quarter of the multiplications that oneDNN's direct method does. Its rounding
error is larger: some millionths of the result, in float32.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from clients.steps.kernels.library import REAL, build, call, channels_innermost

_CHANNEL_BLOCK = 64


def takes_filters(shape: torch.Size) -> bool:
    outputs, channels, *window = shape
    return window == [3, 3] and outputs % _CHANNEL_BLOCK == channels % _CHANNEL_BLOCK == 0


def gains_on(maps: Tensor) -> bool:
    """Whether the kernel is worth using on maps of this size.

    Smaller maps do not fill a 4×4 tile, and fewer pixels do not repay transforming the filters.
    """
    return maps.ndim == 4 and min(maps.shape[2:]) >= 4 and maps[:, 0].numel() >= 64


def winograd(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For K clients: `maps` is B × (K·C) × H × W, `weight` K × O × C × 3 × 3, and `bias` K × O."""
    if not takes_filters(weight.shape[1:]):
        raise ValueError(f"the kernel cannot take weights {list(weight.shape)}")
    kernel = build("winograd", REAL=REAL[weight.dtype], SIDE=_CHANNEL_BLOCK)
    result: Tensor = _Winograd.apply(*channels_innermost(maps, weight), kernel)
    return result if bias is None else result + bias.view(-1, 1, 1)


class _Winograd(torch.autograd.Function):
    """Maps dense tensors in the order of winograd.c to channels-last maps.

    The result is not a view of a dense tensor, since an in-place ReLU on a view costs several
    copies.
    """

    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, kernel: Any) -> Tensor:
        (batch, height, width, _), (clients, outputs, _, _, channels) = maps.shape, weight.shape
        shape = batch, clients * outputs, height, width
        result = torch.empty(shape, dtype=maps.dtype, memory_format=torch.channels_last)
        ctx.kernel, ctx.sizes = kernel, (batch, height, width, clients, channels, outputs)
        call(kernel.forward, ctx.sizes, maps, weight, result)
        ctx.save_for_backward(maps, weight)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_result: Tensor) -> Any:
        maps, weight = ctx.saved_tensors
        of_result = of_result.permute(0, 2, 3, 1).contiguous()
        of_maps = of_weight = None
        if ctx.needs_input_grad[0]:
            of_maps = torch.empty_like(maps)
            call(ctx.kernel.maps_gradient, ctx.sizes, of_result, weight, of_maps)
        if ctx.needs_input_grad[1]:
            of_weight = torch.zeros_like(weight)
            call(ctx.kernel.add_weight_gradient, ctx.sizes, maps, of_result, of_weight)
        return of_maps, of_weight, None
