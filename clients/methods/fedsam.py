"""FedSAM's step (Qu et al. 2022, arXiv 2206.02618): the gradient is taken a little way uphill.

    g = ∇F_k(w_k; batch)
    each step uses   ∇F_k(w_k + ρ·g/‖g‖; the same batch)

This is sharpness-aware minimisation, with two passes over each mini-batch. The first finds the
gradient g of client k's loss F_k at its weights w_k. The second takes the gradient at a point that
is the distance ρ (`rho`) away in the direction of g. The optimiser applies that second gradient to
w_k. Only the first pass updates batch-norm statistics.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from clients.batch import Batch
from clients.context import Backward, Context
from clients.terms import Term

Rho = Annotated[float, Field(ge=0, le=1e30, description="FedSAM's radius.")]


@dataclass(frozen=True)
class Sharpness(Term):
    """FedSAM's term, which takes each step's gradient a short distance uphill from the weights.

    Each step then needs two forward and backward passes.
    """

    name = "fedsam"
    stackable = True
    rho: Rho = 0.1
    """The distance ρ of the uphill move. With 0, a step is an ordinary one."""

    def backward(self, ctx: Context, batch: Batch, backward: Backward) -> Tensor:
        if not self.rho:  # A second pass would still draw other dropout masks.
            return backward(batch)
        loss, gradient = ctx.gradient_of(backward, batch)
        axes = getattr(ctx.model, "axes_of_clients", 0)
        lengths = [g.reshape(*g.shape[:axes], -1).norm(dim=-1).float() for g in gradient.values()]
        scale = self.rho / (torch.stack(lengths).norm(dim=0) + 1e-12)
        with ctx.detour():
            for name, g in gradient.items():
                ascent = g * scale.view(scale.shape + (1,) * (g.ndim - axes))
                ctx.parameters[name].detach().add_(ascent)
            backward(batch)
        return loss
