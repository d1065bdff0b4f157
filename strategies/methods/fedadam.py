"""FedAdam (Reddi et al. 2021, arXiv 2003.00295), by default as `torch.optim.Adam` computes it.

    g = w − Σ n_k w_k / Σ n_k + weight_decay·w
    m ← β₁m + (1 − β₁)g
    v ← β₂v + (1 − β₂)g²
    w ← w − lr · m̂ / (√v̂ + eps)      m̂ = m/(1 − β₁ᵗ), v̂ = v/(1 − β₂ᵗ)

`bias_correction=False` is the paper's own form: m̂ = m, v̂ = v, and v starts at eps².
`keras=True` is its code's: corrected, but with eps/√(1 − β₂ᵗ) for eps.
Flower's FedAdam corrects with the exponent t + 1, and so is none of them.
"""

from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn

from clients.protocol import Tensors
from strategies.composed import ComposedStrategy
from strategies.method import Beta1, Beta2, Eps, Keras, Method, NonNegative, Rate
from strategies.parts import ServerOptimizer

WeightDecay = Annotated[NonNegative, Field(description="L2, on the server.")]
Corrected = Annotated[bool, Field(description="false gives FedAdam as Reddi et al. write it.")]


class Adam(ServerOptimizer, name="adam"):
    remembered = ("t", "m", "v")

    def __init__(
        self,
        lr: Rate = 0.001,
        beta1: Beta1 = 0.9,
        beta2: Beta2 = 0.999,
        eps: Eps = 1e-8,
        weight_decay: WeightDecay = 0.0,
        bias_correction: Corrected = True,
        keras: Keras = False,
    ) -> None:
        if keras and not bias_correction:
            raise ValueError("Keras corrects the bias; remove bias_correction or keras")
        self.lr, self.beta1, self.beta2, self.eps = lr, beta1, beta2, eps
        self.weight_decay, self.bias_correction, self.keras = weight_decay, bias_correction, keras
        self.t = 0
        self.m: Tensors = {}
        self.v: Tensors = {}

    def step(self, weights: Tensors, gradient: Tensors) -> Tensors:
        self.t += 1
        first_v = 0.0 if self.bias_correction else self.eps**2
        return self.apply_rule(self._rule, weights, gradient, m=0.0, v=first_v)

    def _rule(self, w: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        g = g + self.weight_decay * w
        m_hat = m = self.beta1 * m + (1 - self.beta1) * g
        v_hat = v = self.beta2 * v + (1 - self.beta2) * g * g
        if self.bias_correction:
            m_hat, v_hat = m / (1 - self.beta1**self.t), v / (1 - self.beta2**self.t)
        eps = self.eps / (1 - self.beta2**self.t) ** 0.5 if self.keras else self.eps
        return w - self.lr * m_hat / (v_hat.sqrt() + eps), m, v


class FedAdam(ComposedStrategy):
    def __init__(
        self,
        model: nn.Module,
        *,
        lr: Rate = 0.001,
        beta1: Beta1 = 0.9,
        beta2: Beta2 = 0.999,
        eps: Eps = 1e-8,
        weight_decay: WeightDecay = 0.0,
        bias_correction: Corrected = True,
        keras: Keras = False,
        **options: Any,
    ) -> None:
        adam = Adam(lr, beta1, beta2, eps, weight_decay, bias_correction, keras)
        super().__init__(model, optimizer=adam, **options)


METHOD = Method(
    FedAdam,
    summary="Adam on the server",
    without=("optimizer",),
    paper="Reddi et al. 2021, arXiv 2003.00295",
)
