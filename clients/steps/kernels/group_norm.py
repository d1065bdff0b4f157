"""relu(GroupNorm(maps) + shortcut) on channels-last maps, in one kernel each way. In Triton.

PyTorch's own GroupNorm copies such maps out of channels-last and back, and under autocast widens
them to float32. Here one program takes one group of one example, in tiles of pixels × channels.
Sums are in float32, in a fixed order and without atomics, so results repeat.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

_TILE = 4096
_WARPS = 8


def group_norm(
    maps: Tensor,
    groups: int,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    shortcut: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    """Apply group norm, then any shortcut and ReLU. The result has the dtype of `maps`."""
    result: Tensor = _GroupNorm.apply(maps, shortcut, weight, bias, groups, eps, relu)
    return result


def geometry(shape: torch.Size, groups: int) -> dict[str, int]:
    """Return the kernels' compile-time constants. They are compiled for each size of map."""
    _, channels, height, width = shape
    columns = triton.next_power_of_2(channels // groups)
    rows = min(triton.next_power_of_2(height * width), max(_TILE // columns, 1))
    return {
        "PIXELS": height * width,
        "CHANNELS": channels,
        "WIDTH": channels // groups,
        "ROWS": rows,
        "COLUMNS": columns,
        "num_warps": _WARPS,
    }


def _channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        maps: Tensor,
        shortcut: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        groups: int,
        eps: float,
        relu: bool,
    ) -> Tensor:
        maps = _channels_last(maps)
        if shortcut is not None:
            shortcut = _channels_last(shortcut.expand_as(maps))
        result = torch.empty_like(maps)
        moments = maps.new_empty((len(maps), groups, 2), dtype=torch.float32)
        _forward[len(maps), groups](
            maps, shortcut, weight, bias, result, moments, eps, relu, **geometry(maps.shape, groups)
        )
        ctx.save_for_backward(maps, result if relu else None, weight, moments)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_result: Tensor) -> Any:
        maps, gate, weight, moments = ctx.saved_tensors
        examples, groups, _ = moments.shape
        of_maps = torch.empty_like(maps)
        of_shortcut = torch.empty_like(maps) if ctx.needs_input_grad[1] else None
        by_example = moments.new_empty((examples, 2, len(weight)))
        _backward[examples, groups](
            *(maps, gate, weight, moments, _channels_last(of_result)),
            *(of_maps, of_shortcut, by_example),
            **geometry(maps.shape, groups),
        )
        of_weight, of_bias = by_example.sum(0)
        return of_maps, of_shortcut, of_weight, of_bias, None, None, None


@triton.jit
def _tile(
    first: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The places of this program's values from pixel `first` on, and which of them exist."""
    pixel = first + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    example = tl.program_id(0).to(tl.int64) * PIXELS * CHANNELS
    places = example + (pixel * CHANNELS + tl.program_id(1) * WIDTH + column)
    return places, (pixel < PIXELS) & (column < WIDTH)


@triton.jit
def _floats(tensor: tl.tensor, places: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(tensor + places, inside, other=0.0).to(tl.float32)


@triton.jit
def _gated(
    of_result: tl.tensor, gate: tl.tensor, places: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    gradient = _floats(of_result, places, inside)
    if gate is not None:
        gradient = tl.where(_floats(gate, places, inside) > 0, gradient, 0.0)
    return gradient


@triton.jit
def _forward(
    maps: tl.tensor,
    shortcut: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    moments: tl.tensor,
    eps: tl.tensor,
    RELU: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Sums are taken around the first tile's mean, or a large mean would swallow the variance.
    places, inside = _tile(0, PIXELS, CHANNELS, WIDTH, ROWS, COLUMNS)
    centre = tl.sum(_floats(maps, places, inside)) / (min(ROWS, PIXELS) * WIDTH)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, PIXELS, ROWS):
        places, inside = _tile(first, PIXELS, CHANNELS, WIDTH, ROWS, COLUMNS)
        offsets = tl.where(inside, _floats(maps, places, inside) - centre, 0.0)
        sums += offsets
        squares += offsets * offsets
    drift = tl.sum(sums) / (PIXELS * WIDTH)
    mean = centre + drift
    scale = tl.rsqrt(tl.maximum(tl.sum(squares) / (PIXELS * WIDTH) - drift * drift, 0.0) + eps)
    program = tl.program_id(0) * (CHANNELS // WIDTH) + tl.program_id(1)
    tl.store(moments + 2 * program, mean)
    tl.store(moments + 2 * program + 1, scale)

    real = tl.arange(0, COLUMNS) < WIDTH
    channel = tl.program_id(1) * WIDTH + tl.arange(0, COLUMNS)
    gain, shift = _floats(weight, channel, real) * scale, _floats(bias, channel, real)
    for first in range(0, PIXELS, ROWS):
        places, inside = _tile(first, PIXELS, CHANNELS, WIDTH, ROWS, COLUMNS)
        values = (_floats(maps, places, inside) - mean) * gain[None, :] + shift[None, :]
        if shortcut is not None:
            values += _floats(shortcut, places, inside)
        if RELU:
            values = tl.where(values < 0, 0.0, values)  # A NaN must get through to be found.
        tl.store(result + places, values.to(result.dtype.element_ty), inside)


@triton.jit
def _backward(
    maps: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    moments: tl.tensor,
    of_result: tl.tensor,
    of_maps: tl.tensor,
    of_shortcut: tl.tensor,
    by_example: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """With u the normalised values and h = weight·gradient: (h − mean(h) − u·mean(h·u))·scale."""
    program = tl.program_id(0) * (CHANNELS // WIDTH) + tl.program_id(1)
    mean, scale = tl.load(moments + 2 * program), tl.load(moments + 2 * program + 1)
    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, PIXELS, ROWS):
        places, inside = _tile(first, PIXELS, CHANNELS, WIDTH, ROWS, COLUMNS)
        gradient = _gated(of_result, gate, places, inside)
        products += gradient * (_floats(maps, places, inside) - mean)
        sums += gradient
    of_weight, of_bias = tl.sum(products, 0) * scale, tl.sum(sums, 0)
    real = tl.arange(0, COLUMNS) < WIDTH
    channel = tl.program_id(1) * WIDTH + tl.arange(0, COLUMNS)
    own = by_example + tl.program_id(0) * 2 * CHANNELS + channel
    tl.store(own, of_weight, real)
    tl.store(own + CHANNELS, of_bias, real)

    gain = _floats(weight, channel, real)
    slope = tl.sum(of_weight * gain) / (PIXELS * WIDTH)
    level = tl.sum(of_bias * gain) / (PIXELS * WIDTH)
    for first in range(0, PIXELS, ROWS):
        places, inside = _tile(first, PIXELS, CHANNELS, WIDTH, ROWS, COLUMNS)
        gradient = _gated(of_result, gate, places, inside)
        if of_shortcut is not None:
            tl.store(of_shortcut + places, gradient.to(of_shortcut.dtype.element_ty), inside)
        normalised = (_floats(maps, places, inside) - mean) * scale
        values = (gradient * gain[None, :] - level - normalised * slope) * scale
        tl.store(of_maps + places, values.to(of_maps.dtype.element_ty), inside)
