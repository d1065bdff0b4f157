"""FedProx's proximal term (Li et al., arXiv 1812.06127), which any method may add.

    term = (μ/2)‖w_k − w‖²
    gradient = μ(w_k − w)

The term keeps the weights w_k that client k is training close to the model w that it received. μ
(`mu`) is the weight of the term. The client adds the gradient directly in each step, so the term is
not part of the logged loss.
"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from clients.context import Context
from clients.terms import Term

Mu = Annotated[float, Field(ge=0, le=1e30, description="The weight of the proximal term.")]


@dataclass(frozen=True)
class Proximal(Term):
    """FedProx's term (μ/2)‖w_k − w‖², which keeps the weights w_k near the received model w.

    Its gradient is added directly, so the term is not part of the logged loss.
    """

    name = "fedprox"
    stackable = per_example = True
    mu: Mu = 0.1
    """The weight μ of the term."""

    def add_gradient(self, ctx: Context) -> None:
        for name, w_k, gradient in ctx.gradients():
            if name in ctx.received:
                gradient.add_(w_k - ctx.received[name], alpha=float(self.mu))
