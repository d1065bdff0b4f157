"""A small convolution and the 2×2 max pooling behind it, as one CPU kernel.

oneDNN reaches a fraction of its speed with a few channels, and its backward pass
multiplies the zeros that pooling and ReLU leave in seven of eight places. conv_pool.c skips them.
It is compiled for each shape of layer.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from clients.steps.kernels.library import REAL, build, call, channels_innermost


def conv_pool(
    maps: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, ...]
) -> Tensor:
    """For K clients: `maps` is B × (K·C) × H × W, `weight` K × O × C × h × w, and `bias` K × O."""
    maps, weight = channels_innermost(maps, weight)
    (_, height, width, _), (clients, outputs, rows, columns, channels) = maps.shape, weight.shape
    size = (height + 2 * padding[0] - rows + 1) // 2, (width + 2 * padding[1] - columns + 1) // 2
    if min(size) < 1:
        raise ValueError(f"maps of {height}×{width} are too small for this layer")
    kernel = build(
        "conv_pool", REAL=REAL[weight.dtype], H=height, W=width, C=channels, O=outputs,
        KH=rows, KW=columns, PH=padding[0], PW=padding[1],
    )  # fmt: skip
    pooled: Tensor = _ConvPool.apply(
        maps,
        weight,
        None if bias is None else bias.to(weight.dtype).reshape(clients, outputs).contiguous(),
        size,
        kernel,
    )
    return pooled.permute(0, 3, 1, 2)


class _ConvPool(torch.autograd.Function):
    """On dense tensors in the order of conv_pool.c."""

    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor | None, size: Any, kernel: Any
    ) -> Tensor:
        pooled = maps.new_empty((len(maps), *size, weight.shape[:2].numel()))
        winner = torch.empty_like(pooled)  # Room for integers of that width.
        ctx.kernel, ctx.sizes = kernel, (len(maps), len(weight))
        call(kernel.forward, ctx.sizes, maps, weight, bias, pooled, winner)
        ctx.save_for_backward(maps, weight, winner)
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_pooled: Tensor) -> Any:
        maps, weight, winner = ctx.saved_tensors
        of_pooled = of_pooled.contiguous()
        of_maps = torch.empty_like(maps) if ctx.needs_input_grad[0] else None
        of_weight = torch.empty_like(weight)
        call(ctx.kernel.backward, ctx.sizes, maps, weight, winner, of_pooled, of_maps, of_weight)
        of_bias = (
            of_pooled.sum((0, 1, 2)).view(len(weight), -1) if ctx.needs_input_grad[2] else None
        )
        return of_maps, of_weight, of_bias, None, None
