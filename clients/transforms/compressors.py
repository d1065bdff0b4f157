"""Compressors of a change x with n values."""

import copy
import math
from fractions import Fraction
from typing import Annotated, Self

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from clients.transforms.base import Compressor, TransformContext
from clients.vector import Tensors, send

Share = Annotated[float, Field(gt=0, le=1, description="The share of the values that is sent.")]
_BUCKET = 512


class _Sparse(Compressor):
    """k = ⌈share·n⌉ values, each with its index."""

    def __init__(self, share: Share = 0.01) -> None:
        self.share = share

    def _count(self, size: int) -> int:
        return math.ceil(size * Fraction(str(self.share)))

    def _code(self, values: Tensor, indices: Tensor, size: int) -> Tensors:
        return {"values": values, "indices": indices.int() if size <= 2**31 else indices}

    def decode(self, code: Tensors, size: int) -> Tensor:
        return code["values"].new_zeros(size).scatter_(0, code["indices"].long(), code["values"])

    def check(self, code: Tensors, size: int) -> None:
        indices = code["indices"].long()
        if indices[0] < 0 or indices[-1] >= size or (indices.diff() <= 0).any():
            raise ValueError(f"its indices do not rise from 0 to at most {size - 1}")


class TopK(_Sparse):
    """A compressor that sends the k values of largest magnitude (Stich et al. 2018).

    The values are chosen over the whole model, and each is sent with its index.

    Args:
        share: The share of the model's n values that is sent, so that k = ⌈share·n⌉.
    """

    biased = fixed_size = True

    def encode(self, change: Tensor, passage: TransformContext) -> Tensors:
        indices = change.abs().topk(self._count(len(change)), sorted=False).indices.sort().values
        return self._code(change[indices], indices, len(change))


class RandK(_Sparse):
    """A compressor that sends k values chosen at random, each with its index.

    The values are multiplied by n/k, which makes the result unbiased. Under error feedback they are
    sent unscaled.

    Args:
        share: The share of the model's n values that is sent, so that k = ⌈share·n⌉.
    """

    fixed_size = True
    _unbiased = True

    def encode(self, change: Tensor, passage: TransformContext) -> Tensors:
        size, count = len(change), self._count(len(change))
        drawn = passage.generator.choice(size, count, replace=False, shuffle=False)
        indices = send(torch.from_numpy(drawn), change.device).sort().values
        return self._code(change[indices] * (size / count if self._unbiased else 1), indices, size)

    def with_feedback(self) -> Self:
        unscaled = copy.copy(self)
        unscaled._unbiased = False  # noqa: SLF001 (our own copy)
        return unscaled


class Quantise(Compressor):
    """A compressor that rounds each value at random to a few bits (as in Alistarh et al. 2017).

    Each block of 512 values gets `2**bits` evenly spaced levels, from its smallest value to its
    largest. A value is rounded to one of the two nearest levels, with probabilities that make the
    result unbiased.

    Args:
        bits: The number of bits for each value, from 1 to 16. Error feedback needs at least 2.
    """

    fixed_size = True

    def __init__(
        self, bits: Annotated[int, Field(ge=1, le=16, description="For each value.")] = 8
    ) -> None:
        self.bits, self._top = bits, 2**bits - 1

    def encode(self, change: Tensor, passage: TransformContext) -> Tensors:
        size, device = len(change), change.device
        buckets = torch.cat([change, change[-1:].expand(-size % _BUCKET)]).view(-1, _BUCKET)
        low, high = buckets.aminmax(dim=1, keepdim=True)
        step = (high - low) / self._top
        exact = (buckets - low).div_(step).nan_to_num_(0).flatten()[:size]
        chance = torch.rand(size, generator=passage.torch_generator(device), device=device)
        levels = exact.add_(chance).floor_().clamp_(max=self._top).int()
        pieces = [(levels >> shift).to(torch.uint8) for shift in range(0, self.bits - 7, 8)]
        pieces += [_packed((levels >> bit) & 1) for bit in range(self.bits // 8 * 8, self.bits)]
        return {"levels": torch.cat(pieces), "scales": torch.cat([low, step], dim=1)}

    def decode(self, code: Tensors, size: int) -> Tensor:
        octets, single = divmod(self.bits, 8)
        pieces = code["levels"].split([size] * octets + [math.ceil(size / 8)] * single)
        levels = code["scales"].new_zeros(len(code["scales"]), _BUCKET)
        for place, piece in enumerate(pieces):
            bit = 8 * place if place < octets else 7 * octets + place
            digits = piece if place < octets else _unpacked(piece, size)
            levels.view(-1)[:size].add_(digits, alpha=2**bit)
        low, step = code["scales"].split(1, dim=1)
        return levels.mul_(step).add_(low).flatten()[:size]

    def with_feedback(self) -> Self:
        if self.bits == 1:
            raise ValueError("one bit errs by more than the change; use more bits, or no feedback")
        return self


class Sign(Compressor):
    """A compressor that sends one bit for each value, its sign (Karimireddy et al. 2019).

    A change x of n values is decoded as sign(x)·‖x‖₁/n. Zero counts as positive.
    """

    biased = fixed_size = True

    def encode(self, change: Tensor, passage: TransformContext) -> Tensors:
        return {"signs": _packed(change >= 0), "scale": change.abs().mean()}

    def decode(self, code: Tensors, size: int) -> Tensor:
        return torch.where(_unpacked(code["signs"], size).bool(), code["scale"], -code["scale"])


class Float16(Compressor):
    """A compressor that rounds each value to half precision."""

    fixed_size = True

    def encode(self, change: Tensor, passage: TransformContext) -> Tensors:
        return {"values": change.half()}

    def decode(self, code: Tensors, size: int) -> Tensor:
        return code["values"].float()


def _packed(bits: Tensor) -> Tensor:
    rows = functional.pad(bits.to(torch.uint8), (0, -len(bits) % 8)).view(8, -1)
    return (rows << _places(bits)).sum(0, dtype=torch.uint8)


def _unpacked(octets: Tensor, size: int) -> Tensor:
    return ((octets >> _places(octets)) & 1).flatten()[:size]


def _places(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)[:, None]
