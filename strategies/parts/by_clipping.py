"""Robust averages that limit how far one client can pull the global model.

They clip a vector x to the length r by clip(x, r) = x · min(1, r/‖x‖). Every client counts equally.
Float buffers take their median, since a clipped variance could turn negative.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from clients.protocol import Tensors, Update
from clients.transforms.flattener import Flattener
from clients.vector import norm
from clients.weights import Role
from strategies.parts import Weighting
from strategies.parts.robust import Median

Radius = Annotated[float, Field(gt=0, le=1e30, description="A length of the weights' change.")]


class NormBound(Weighting, name="norm_bound"):
    """A robust mean that clips each client's update to a maximum length (Sun et al. 2019).

    With w for the global model and Δ_k for the change that client k made to it, the result is::

        w + mean clip(Δ_k, bound)        clip(x, r) = x · min(1, r/‖x‖)

    Every client counts equally. Float buffers take their median.

    Args:
        bound: The largest L2 norm that a client's change may have.
    """

    streams = False
    only_reads_updates = True
    """Whether this class never changes an update's tensors in place. It is not inherited."""

    def __init__(self, bound: Radius = 1.0) -> None:
        self._radius = bound

    def average(self, updates: Iterable[Update], current: Tensors) -> Tensors:
        held, roles = list(updates), self.federation.layout.roles
        buffers = {name: t for name, t in current.items() if roles[name] is not Role.TRAINABLE}
        flattener = Flattener({name: t for name, t in current.items() if name not in buffers})
        if not flattener.size:
            return Median().average(held, current)
        start = flattener.read(current)
        changes = [flattener.read(update.tensors).sub_(start) for update in held]
        return flattener.moved(current, self._step(changes), Median().average(held, buffers))

    def _step(self, changes: Sequence[Tensor]) -> Tensor:
        return self._clipped_mean(changes, torch.zeros_like(changes[0]))

    def _clipped_mean(self, changes: Sequence[Tensor], centre: Tensor) -> Tensor:
        total = torch.zeros_like(centre)
        for change in changes:
            pull = (change - centre).nan_to_num_()
            total.addcmul_(pull, (self._radius / norm(pull)).clamp(max=1))
        return centre + total / len(changes)


class CenteredClipping(NormBound, name="centered_clipping"):
    """A robust mean that clips updates around the last round's step (Karimireddy et al. 2021).

    With w for the global model and Δ_k for the change that client k made to it, the result is w +
    v. The step v starts as the last round's, or as 0, and is refined `iterations` times by::

        v ← v + mean clip(Δ_k − v, radius)        clip(x, r) = x · min(1, r/‖x‖)

    Every client counts equally. Float buffers take their median.

    Args:
        radius: The L2 distance from v at which a client's change is clipped.
        iterations: How often v is refined in each round.
    """

    remembered = ("centre",)

    def __init__(
        self, radius: Radius = 1.0, iterations: Annotated[int, Field(ge=1, le=1000)] = 1
    ) -> None:
        super().__init__(radius)
        self.iterations = iterations
        self.centre: Tensor | None = None
        """The latest step v as a flat vector, or None before the first round."""

    def _step(self, changes: Sequence[Tensor]) -> Tensor:
        centre = torch.zeros_like(changes[0]) if self.centre is None else self.centre
        for _ in range(self.iterations):
            centre = self._clipped_mean(changes, centre)
        self.centre = centre
        return centre
