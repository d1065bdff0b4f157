"""FedAvg, federated averaging (McMahan et al. 2017, arXiv 1602.05629).

    g = w − Σ n_k w_k / Σ n_k
    w ← w − lr·g                 at lr 1 this is the average itself

FedAvg is the standard method of federated learning, and the baseline for all others. In each round
some clients train the global model on their own data. The server averages their models, weighted by
their numbers of examples.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples. The server treats g as a gradient (the pseudo-gradient), and steps with its own
learning rate lr, which is 1 by default.
"""

from typing import Any

from torch import nn

from clients.protocol import Tensors
from strategies.composed import ComposedStrategy
from strategies.method import Method, Rate
from strategies.parts import ServerOptimizer


class Sgd(ServerOptimizer, name="sgd"):
    """The plain server step w ← w − lr·g, for the weights w and the pseudo-gradient g.

    Args:
        lr: The server's learning rate. At 1, the new weights are the clients' average itself.
    """

    def __init__(self, lr: Rate = 1.0) -> None:
        self.lr = lr

    def step(self, weights: Tensors, gradient: Tensors) -> Tensors:
        return self.apply_rule(lambda w, g: [w.sub(g, alpha=self.lr)], weights, gradient)

    def advance(self, weights: Tensors, average: Tensors) -> Tensors:
        # Skipping five passes over the model matters when clients are quick.
        return average if self.lr == 1 else super().advance(weights, average)


class FedAvg(ComposedStrategy):
    """FedAvg, which averages the clients' models by their numbers of examples.

    Args:
        model: The network whose tensors are the first global weights.
        lr: The server's learning rate. None stands for 1, at which the new model is the average.
        optimizer: A server optimiser in place of the plain step, as a name or a `ServerOptimizer`.
        **options: Passed on to `ComposedStrategy`.

    Raises:
        ValueError: If both `lr` and `optimizer` are given.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: Rate | None = None,
        optimizer: str | ServerOptimizer | None = None,
        **options: Any,
    ) -> None:
        if lr is not None and optimizer is not None:
            raise ValueError("with an optimizer, set lr among the optimizer's own settings")
        super().__init__(model, optimizer=optimizer or Sgd(1.0 if lr is None else lr), **options)


METHOD = Method(
    FedAvg, summary="Average by number of examples", paper="McMahan et al. 2017, arXiv 1602.05629"
)
