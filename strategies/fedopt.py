"""FedYogi and FedAdagrad (Reddi et al. 2021, arXiv 2003.00295, algorithm 2).

    g = w − Σ n_k w_k / Σ n_k
    m ← β₁m + (1 − β₁)g
    v ← v − (1 − β₂) g² sign(v − g²)     Yogi
    v ← v + g²                           Adagrad
    w ← w − lr · m / (√v + eps)

v starts at eps², as the paper asks; Flower starts it at 0.
"""

from abc import abstractmethod
from typing import Any

from torch import Tensor, nn

from clients.protocol import Tensors
from strategies.composed import ComposedStrategy
from strategies.parts import ServerOptimizer


class _Adaptive(ServerOptimizer):
    remembered = ("m", "v")

    def __init__(self, lr: float, beta1: float, eps: float) -> None:
        self.lr, self.beta1, self.eps = lr, beta1, eps
        self.m: Tensors = {}
        self.v: Tensors = {}

    @abstractmethod
    def _next_v(self, v: Tensor, g_squared: Tensor) -> Tensor: ...

    def step(self, weights: Tensors, gradient: Tensors) -> Tensors:
        return self._apply(self._rule, weights, gradient, m=0.0, v=self.eps**2)

    def _rule(self, w: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        m = self.beta1 * m + (1 - self.beta1) * g
        v = self._next_v(v, g * g)
        return w - self.lr * m / (v.sqrt() + self.eps), m, v


class Yogi(_Adaptive, name="yogi"):
    def __init__(
        self, lr: float = 0.01, beta1: float = 0.9, beta2: float = 0.99, eps: float = 1e-3
    ) -> None:
        super().__init__(lr, beta1, eps)
        self.beta2 = beta2

    def _next_v(self, v: Tensor, g_squared: Tensor) -> Tensor:
        return v - (1 - self.beta2) * g_squared * (v - g_squared).sign()


class Adagrad(_Adaptive, name="adagrad"):
    def __init__(self, lr: float = 0.01, beta1: float = 0.0, eps: float = 1e-3) -> None:
        super().__init__(lr, beta1, eps)

    def _next_v(self, v: Tensor, g_squared: Tensor) -> Tensor:
        return v + g_squared


class FedYogi(ComposedStrategy):
    def __init__(
        self,
        model: nn.Module,
        *,
        lr: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.99,
        eps: float = 1e-3,
        **options: Any,
    ) -> None:
        super().__init__(model, optimizer=Yogi(lr, beta1, beta2, eps), **options)


class FedAdagrad(ComposedStrategy):
    def __init__(
        self,
        model: nn.Module,
        *,
        lr: float = 0.01,
        beta1: float = 0.0,
        eps: float = 1e-3,
        **options: Any,
    ) -> None:
        super().__init__(model, optimizer=Adagrad(lr, beta1, eps), **options)
