"""FedYogi (Reddi et al. 2021, arXiv 2003.00295, algorithm 2).

    g = w − Σ n_k w_k / Σ n_k
    m ← β₁m + (1 − β₁)g
    v ← v − (1 − β₂) g² sign(v − g²)
    w ← w − lr · m / (√v + eps)

v starts at eps², as the paper asks; Flower starts it at 0. `keras=True` is the authors' code:
v starts at 0, and lr is multiplied by √(1 − β₂ᵗ)/(1 − β₁ᵗ).
"""

from typing import Any

from torch import Tensor, nn

from clients.protocol import Tensors
from strategies.composed import ComposedStrategy
from strategies.method import Beta1, Beta2, Eps, Keras, Method, Rate
from strategies.parts import ServerOptimizer


class Yogi(ServerOptimizer, name="yogi"):
    remembered = ("t", "m", "v")

    def __init__(
        self,
        lr: Rate = 0.01,
        beta1: Beta1 = 0.9,
        beta2: Beta2 = 0.99,
        eps: Eps = 1e-3,
        keras: Keras = False,
    ) -> None:
        self.lr, self.beta1, self.beta2, self.eps = lr, beta1, beta2, eps
        self.keras, self.t = keras, 0
        self.m: Tensors = {}
        self.v: Tensors = {}

    def step(self, weights: Tensors, gradient: Tensors) -> Tensors:
        self.t += 1
        return self.apply_rule(
            self._rule, weights, gradient, m=0.0, v=0.0 if self.keras else self.eps**2
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict({"t": 0, **state})  # Format 1 has no t.

    def _rule(self, w: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        m = self.beta1 * m + (1 - self.beta1) * g
        v = v - (1 - self.beta2) * (g * g) * (v - g * g).sign()
        correction = (1 - self.beta2**self.t) ** 0.5 / (1 - self.beta1**self.t) if self.keras else 1
        return w - self.lr * correction * m / (v.sqrt() + self.eps), m, v


class FedYogi(ComposedStrategy):
    def __init__(
        self,
        model: nn.Module,
        *,
        lr: Rate = 0.01,
        beta1: Beta1 = 0.9,
        beta2: Beta2 = 0.99,
        eps: Eps = 1e-3,
        keras: Keras = False,
        **options: Any,
    ) -> None:
        super().__init__(model, optimizer=Yogi(lr, beta1, beta2, eps, keras), **options)


METHOD = Method(
    FedYogi,
    summary="Yogi on the server",
    without=("optimizer",),
    paper="Reddi et al. 2021, arXiv 2003.00295",
)
