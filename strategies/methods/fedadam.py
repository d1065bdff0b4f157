"""FedAdam (Reddi et al. 2021, arXiv 2003.00295).

    g = w − Σ n_k w_k / Σ n_k + weight_decay·w
    m ← β₁m + (1 − β₁)g
    v ← β₂v + (1 − β₂)g²
    w ← w − lr · m̂ / (√v̂ + eps)      m̂ = m/(1 − β₁ᵗ), v̂ = v/(1 − β₂ᵗ)

The server treats the difference g between the global model and the clients' average as a gradient,
and takes an Adam step with it. This gives the server momentum, and each parameter its own step
size, while the clients train as in FedAvg.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples. m and v are moving averages of g and g², with the decays β₁ (`beta1`) and β₂
(`beta2`). m̂ and v̂ are their bias-corrected values after t steps. lr is the server's learning
rate, eps keeps the denominator above 0, and `weight_decay` is an L2 penalty on the server.

By default, the step is the one that `torch.optim.Adam` computes. `bias_correction=False` gives the
paper's own form, in which m̂ = m, v̂ = v, and v starts at eps². `keras=True` follows the authors'
code, which corrects the bias but uses eps/√(1 − β₂ᵗ) in place of eps. Flower's FedAdam corrects
with the exponent t + 1, and so matches none of these three forms.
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
    """The Adam server optimiser. By default it steps as `torch.optim.Adam` does.

    Args:
        lr: The server's learning rate.
        beta1: The decay β₁ of the first moment.
        beta2: The decay β₂ of the second moment.
        eps: A constant that is added to the square root of the second moment.
        weight_decay: The weight of an L2 penalty, which is added to the pseudo-gradient.
        bias_correction: Whether to correct the bias of both moments. False gives the form in Reddi
            et al. 2021, in which the second moment starts at eps².
        keras: Whether to step as Keras does, as in Reddi et al.'s code. At step t, that uses
            eps/√(1 − β₂ᵗ) in place of eps.

    Raises:
        ValueError: If `keras` is set without `bias_correction`.
    """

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
        """The number of steps taken so far."""
        self.m: Tensors = {}
        """The first moment, a moving average of the pseudo-gradients."""
        self.v: Tensors = {}
        """The second moment, a moving average of the squared pseudo-gradients."""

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
    """FedAdam: FedAvg with `Adam` as the server optimiser.

    Args:
        model: The network whose tensors are the first global weights.
        lr: The server's learning rate.
        beta1: The decay β₁ of the first moment.
        beta2: The decay β₂ of the second moment.
        eps: A constant that is added to the square root of the second moment.
        weight_decay: The weight of an L2 penalty, which is added to the pseudo-gradient.
        bias_correction: Whether to correct the bias of both moments. False gives the form in Reddi
            et al. 2021, in which the second moment starts at eps².
        keras: Whether to step as Keras does, as in Reddi et al.'s code. At step t, that uses
            eps/√(1 − β₂ᵗ) in place of eps.
        **options: Passed on to `ComposedStrategy`. They may not include `optimizer`.

    Raises:
        ValueError: If `keras` is set without `bias_correction`.
    """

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
