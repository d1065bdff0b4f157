"""FedProx's term (Li et al., arXiv 1812.06127), which any method may add: (μ/2)‖w_k − w‖².

Its gradient is μ(w_k − w), where w is the model that the client received.
"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from clients.context import Context
from clients.terms import Term

Mu = Annotated[float, Field(ge=0, le=1e30, description="The weight of the proximal term.")]


@dataclass(frozen=True)
class Proximal(Term):
    name = "fedprox"
    stackable = per_example = True
    mu: Mu = 0.1

    def add_gradient(self, ctx: Context) -> None:
        for name, w_k, gradient in ctx.gradients():
            if name in ctx.received:
                gradient.add_(w_k - ctx.received[name], alpha=float(self.mu))
