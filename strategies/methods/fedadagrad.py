"""FedAdagrad (Reddi et al. 2021, arXiv 2003.00295, algorithm 2).

g = w − Σ n_k w_k / Σ n_k
m ← β₁m + (1 − β₁)g
v ← v + g²                           v starts at eps², as the paper asks; Flower's at 0
w ← w − lr · m / (√v + eps)

`keras=True` is the authors' code, in which v starts at 0.
"""

from typing import Any

from torch import Tensor, nn

from clients.protocol import Tensors
from strategies.composed import ComposedStrategy
from strategies.method import Beta1, Eps, Keras, Method, Rate
from strategies.parts import ServerOptimizer


class Adagrad(ServerOptimizer, name="adagrad"):
    remembered = ("m", "v")

    def __init__(
        self, lr: Rate = 0.01, beta1: Beta1 = 0.0, eps: Eps = 1e-3, keras: Keras = False
    ) -> None:
        self.lr, self.beta1, self.eps, self.keras = lr, beta1, eps, keras
        self.m: Tensors = {}
        self.v: Tensors = {}

    def step(self, weights: Tensors, gradient: Tensors) -> Tensors:
        return self.apply_rule(
            self._rule, weights, gradient, m=0.0, v=0.0 if self.keras else self.eps**2
        )

    def _rule(self, w: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        m, v = self.beta1 * m + (1 - self.beta1) * g, v + g * g
        return w - self.lr * m / (v.sqrt() + self.eps), m, v


class FedAdagrad(ComposedStrategy):
    def __init__(
        self,
        model: nn.Module,
        *,
        lr: Rate = 0.01,
        beta1: Beta1 = 0.0,
        eps: Eps = 1e-3,
        keras: Keras = False,
        **options: Any,
    ) -> None:
        super().__init__(model, optimizer=Adagrad(lr, beta1, eps, keras), **options)


METHOD = Method(
    FedAdagrad,
    summary="Adagrad on the server",
    without=("optimizer",),
    paper="Reddi et al. 2021, arXiv 2003.00295",
)
