"""SGD in one pass over a float32 weight, which also renews its bf16 copy. In Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def sgd_step(
    weight: Tensor,
    copy: Tensor,
    gradient: Tensor,
    velocity: Tensor | None,
    *,
    rate: Tensor,
    decay: float,
    momentum: float,
) -> None:
    """`copy` and `velocity` lie in memory as `weight` does. The rate is read on the device."""
    strides = zip(weight.shape, weight.stride(), gradient.stride(), strict=True)
    if any(size > 1 and own != other for size, own, other in strides):
        gradient = torch.empty_like(weight).copy_(gradient)
    count = weight.numel()
    _step[(triton.cdiv(count, _BLOCK),)](
        weight, copy, gradient, velocity, rate, count, float(decay), float(momentum), BLOCK=_BLOCK
    )


@triton.jit
def _step(
    weight: tl.tensor,
    copy: tl.tensor,
    gradient: tl.tensor,
    velocity: tl.tensor,
    rate: tl.tensor,
    count: tl.tensor,
    decay: tl.tensor,
    momentum: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    value = tl.load(weight + places, inside)
    direction = tl.load(gradient + places, inside).to(tl.float32) + decay * value
    if velocity is not None:
        direction += momentum * tl.load(velocity + places, inside)
        tl.store(velocity + places, direction, inside)
    value -= tl.load(rate) * direction
    tl.store(weight + places, value, inside)
    tl.store(copy + places, value.to(tl.bfloat16), inside)
