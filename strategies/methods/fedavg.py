"""FedAvg (McMahan et al. 2017, arXiv 1602.05629), with a server learning rate.

g = w − Σ n_k w_k / Σ n_k
w ← w − lr·g                 at lr 1 this is the average itself
"""

from typing import Any

from torch import nn

from clients.protocol import Tensors
from strategies.composed import ComposedStrategy
from strategies.method import Method, Rate
from strategies.parts import ServerOptimizer


class Sgd(ServerOptimizer, name="sgd"):
    def __init__(self, lr: Rate = 1.0) -> None:
        self.lr = lr

    def step(self, weights: Tensors, gradient: Tensors) -> Tensors:
        return self.apply_rule(lambda w, g: [w.sub(g, alpha=self.lr)], weights, gradient)

    def advance(self, weights: Tensors, average: Tensors) -> Tensors:
        # Skipping five passes over the model matters when clients are quick.
        return average if self.lr == 1 else super().advance(weights, average)


class FedAvg(ComposedStrategy):
    def __init__(
        self,
        model: nn.Module,
        *,
        lr: Rate | None = None,
        optimizer: str | ServerOptimizer | None = None,
        **options: Any,
    ) -> None:
        if lr is not None and optimizer is not None:
            raise ValueError("lr is the rate of the plain server step; give it to the optimizer")
        super().__init__(model, optimizer=optimizer or Sgd(1.0 if lr is None else lr), **options)


METHOD = Method(
    FedAvg, summary="Average by number of examples", paper="McMahan et al. 2017, arXiv 1602.05629"
)
