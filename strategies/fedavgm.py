"""FedAvgM (Hsu et al. 2019, arXiv 1909.06335): momentum on the server, without dampening.

g = w − Σ n_k w_k / Σ n_k
v ← momentum·v + g
w ← w − lr·v                 with Nesterov: w − lr·(g + momentum·v)
"""

from typing import Any

from torch import Tensor, nn

from clients.protocol import Tensors
from strategies.composed import ComposedStrategy
from strategies.parts import ServerOptimizer


class Momentum(ServerOptimizer, name="momentum"):
    remembered = ("v",)

    def __init__(self, lr: float = 1.0, momentum: float = 0.9, nesterov: bool = False) -> None:
        self.lr, self.momentum, self.nesterov = lr, momentum, nesterov
        self.v: Tensors = {}

    def step(self, weights: Tensors, gradient: Tensors) -> Tensors:
        return self._apply(self._rule, weights, gradient, v=0.0)

    def _rule(self, w: Tensor, g: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        v = self.momentum * v + g
        return w - self.lr * (g + self.momentum * v if self.nesterov else v), v


class FedAvgM(ComposedStrategy):
    def __init__(
        self,
        model: nn.Module,
        *,
        lr: float = 1.0,
        momentum: float = 0.9,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(model, optimizer=Momentum(lr, momentum, nesterov), **options)
