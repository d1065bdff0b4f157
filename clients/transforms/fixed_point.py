"""An update as whole numbers that add up exactly, which secure aggregation needs.

With q_k for client k's share of the cohort's weight, and Δ_k for its change:

    x_k = ⌊q_k · Δ_k / unit + u⌋        u is uniform from 0 to 1, and follows from the seed
    Σ q_k Δ_k ≈ unit · Σ x_k

The shares sum to 1, so if every change is within the range, the sum is too. Trainable weights take
32 bits. Buffers, whose values may be large, take 64.

Under client-level privacy, Δ_k is first clipped to the clipping norm. It is then rounded towards
zero, so that it stays within that norm.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from clients.protocol import Instruction, Tensors, Update, generator
from clients.transforms.flattener import Flattener
from clients.vector import blocks, is_inexact, real
from clients.weights import Layout, copies_among, tensors_of

WEIGHT_RANGE, BUFFER_RANGE = 2.0**6, 2.0**34
"""The largest change of one value in a round."""
# One bit is for the sign, and one leaves room for every client's rounding.
_WEIGHT_STEPS, _BUFFER_STEPS = 2**30, 2**62


class OutOfRange(ValueError):
    """The update has a value that fixed point cannot hold."""


@dataclass(frozen=True)
class Summand:
    """An update in fixed point. Sums wrap around, which lets masks hide a value and then cancel."""

    weights: NDArray[np.int32]
    buffers: NDArray[np.int64]
    """The buffers' changes, then a flag for adaptive clipping that is 1 if nothing was clipped."""

    @property
    def arrays(self) -> list[NDArray[Any]]:
        return [self.weights, self.buffers]

    @property
    def nbytes(self) -> int:
        return self.weights.nbytes + self.buffers.nbytes

    def add(self, other: "Summand") -> None:
        np.add(self.weights, other.weights, out=self.weights)
        np.add(self.buffers, other.buffers, out=self.buffers)


class FixedPoint:
    def __init__(self, model: nn.Module, layout: Layout, seed: int) -> None:
        self.flattener, self._seed = Flattener.trainable(model, layout), seed
        buffers = self.flattener.rest_of(tensors_of(model))
        self._twins = copies_among(buffers)
        self._sizes = {n: real(t).numel() for n, t in buffers.items() if n not in self._twins}

    def zeros(self) -> Summand:
        buffers = sum(self._sizes.values())
        return Summand(np.zeros(self.flattener.size, np.int32), np.zeros(buffers + 1, np.int64))

    def encode(
        self, instruction: Instruction, update: Update, share: float, clip: float | None
    ) -> Summand:
        """Convert an update to fixed point. The host computes it, so all devices give the same.

        Raises:
            FloatingPointError: If the change is not finite.
            OutOfRange: If the change is beyond the range.
        """
        if update.extras:
            raise ValueError(f"secure aggregation cannot mask its extra {min(update.extras)}")
        summand, start = self.zeros(), instruction.tensors
        change = self.flattener.read(update.tensors).cpu() - self.flattener.read(start).cpu()
        pieces = zip(blocks(change), blocks(torch.from_numpy(summand.weights)), strict=True)
        if clip is not None:
            _require_within(change, np.inf, "a weight")
            length = float(
                np.sqrt(sum(np.square(b.double().numpy()).sum() for b in blocks(change)))
            )
            # A little under 1, so that no rounding of these floats can lengthen it.
            factor = (1 - 1e-9) * share * _WEIGHT_STEPS / max(length, clip)
            for values, whole in pieces:
                whole.copy_((values.double() * factor).trunc_())
            summand.buffers[-1] = length <= clip
            return summand
        _require_within(change, WEIGHT_RANGE, "a weight")
        rng = generator(self._seed, "fixed point", instruction.round, update.client_id)
        for values, whole in pieces:
            whole.copy_(_rounded(values, share * _WEIGHT_STEPS / WEIGHT_RANGE, rng))
        for name, whole in self._by_buffer(summand).items():
            new, old = (
                real(each[name]).cpu().double().flatten() for each in (update.tensors, start)
            )
            # A value that has not changed may be infinite, as in an attention mask.
            moved = torch.where(new.isclose(old, 0, 0, equal_nan=True), 0, new - old)
            _require_within(moved, BUFFER_RANGE, name)
            whole.copy_(_rounded(moved, share * _BUFFER_STEPS / BUFFER_RANGE, rng))
        return summand

    def change_of_weights(self, total: Summand, clip: float | None) -> Tensor:
        """Σ q_k Δ_k, as one vector of float64."""
        unit = (WEIGHT_RANGE if clip is None else clip) / _WEIGHT_STEPS
        return torch.from_numpy(total.weights * unit)

    def mean(self, start: Tensors, total: Summand, shares: float) -> Tensors:
        """The mean model of the clients in the total, whose shares sum to `shares`."""
        buffers = {}
        for name, whole in self._by_buffer(total).items():
            old = real(start[name])
            moved = (whole.double() * (BUFFER_RANGE / _BUFFER_STEPS / shares)).view(old.shape)
            moved = moved.to(old.device)
            new = old + moved if is_inexact(old) else old.long() + moved.round().long()
            new = new.to(old.dtype)
            buffers[name] = torch.view_as_complex(new) if start[name].is_complex() else new
        buffers |= {name: buffers[first] for name, first in self._twins.items()}
        change = self.change_of_weights(total, None).div_(shares).to(self.flattener.dtype)
        return self.flattener.moved(start, change.to(next(iter(start.values())).device), buffers)

    def _by_buffer(self, summand: Summand) -> Tensors:
        """Split the summand's `buffers` into one view for each buffer, by name."""
        *pieces, _ = torch.from_numpy(summand.buffers).split([*self._sizes.values(), 1])
        return dict(zip(self._sizes, pieces, strict=True))


def _rounded(values: Tensor, factor: float, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(np.floor(values.double().numpy() * factor + rng.random(len(values))))


def _require_within(change: Tensor, limit: float, name: str) -> None:
    largest = float(change.abs().max()) if change.numel() else 0.0
    if not np.isfinite(largest):
        raise FloatingPointError(f"{name} is not finite")
    if largest > limit:
        raise OutOfRange(
            f"{name} has changed by more than {limit:g}, which is secure aggregation's range; "
            "lower client.lr"
        )
