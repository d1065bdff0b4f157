"""FedAvgM (Hsu et al. 2019, arXiv 1909.06335): momentum on the server, without dampening.

g = w − Σ n_k w_k / Σ n_k
v ← momentum·v + g
w ← w − lr·v                 with Nesterov: w − lr·(g + momentum·v)
"""

from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn

from clients.protocol import Tensors
from strategies.composed import ComposedStrategy
from strategies.method import BelowOne, Method, Rate
from strategies.parts import ServerOptimizer

Decay = Annotated[BelowOne, Field(description="The server's momentum.")]
Nesterov = Annotated[bool, Field(description="Nesterov's form of that momentum.")]


class Momentum(ServerOptimizer, name="momentum"):
    remembered = ("v",)

    def __init__(self, lr: Rate = 1.0, momentum: Decay = 0.9, nesterov: Nesterov = False) -> None:
        self.lr, self.momentum, self.nesterov = lr, momentum, nesterov
        self.v: Tensors = {}

    def step(self, weights: Tensors, gradient: Tensors) -> Tensors:
        return self.apply_rule(self._rule, weights, gradient, v=0.0)

    def _rule(self, w: Tensor, g: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        v = self.momentum * v + g
        return w - self.lr * (g + self.momentum * v if self.nesterov else v), v


class FedAvgM(ComposedStrategy):
    def __init__(
        self,
        model: nn.Module,
        *,
        lr: Rate = 1.0,
        momentum: Decay = 0.9,
        nesterov: Nesterov = False,
        **options: Any,
    ) -> None:
        super().__init__(model, optimizer=Momentum(lr, momentum, nesterov), **options)


METHOD = Method(
    FedAvgM,
    summary="Momentum on the server",
    without=("optimizer",),
    paper="Hsu et al. 2019, arXiv 1909.06335",
)
