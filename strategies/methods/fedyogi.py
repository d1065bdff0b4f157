"""FedYogi (Reddi et al. 2021, arXiv 2003.00295, algorithm 2).

    g = w − Σ n_k w_k / Σ n_k
    m ← β₁m + (1 − β₁)g
    v ← v − (1 − β₂) g² sign(v − g²)
    w ← w − lr · m / (√v + eps)

The server treats the difference g between the global model and the clients' average as a gradient,
and takes a Yogi step with it. Like Adam, Yogi gives each parameter its own step size. But its
second moment v changes by an amount that does not grow with v, so the step sizes rise less abruptly
when the gradients become small.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples. m is a moving average of g with the decay β₁ (`beta1`), and β₂ (`beta2`) sets how
slowly v changes. lr is the server's learning rate, and eps keeps the denominator above 0.

v starts at eps², as the paper asks, whereas Flower starts it at 0. `keras=True` follows the
authors' code, in which v starts at 0 and lr is multiplied by √(1 − β₂ᵗ)/(1 − β₁ᵗ) at step t.
"""

from typing import Any

from torch import Tensor, nn

from clients.protocol import Tensors
from strategies.composed import ComposedStrategy
from strategies.method import Beta1, Beta2, Eps, Keras, Method, Rate
from strategies.parts import ServerOptimizer


class Yogi(ServerOptimizer, name="yogi"):
    """The Yogi server optimiser, in the form of Reddi et al. 2021.

    For the weights w and the pseudo-gradient g, a step is::

        m ← β₁m + (1 − β₁)g
        v ← v − (1 − β₂) g² sign(v − g²)
        w ← w − lr · m / (√v + eps)

    Args:
        lr: The server's learning rate.
        beta1: The decay β₁ of the first moment.
        beta2: The constant β₂. The nearer it is to 1, the more slowly the second moment changes.
        eps: A constant that is added to the square root of the second moment.
        keras: Whether to step as Reddi et al.'s code does. The second moment then starts at 0 and
            not at eps², and the learning rate is corrected for bias.

    Attributes:
        t: The number of steps taken so far.
        m: The first moment, a moving average of the pseudo-gradients.
        v: The second moment, which follows the squared pseudo-gradients.
    """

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
        super().load_state_dict({"t": 0, **state})  # Checkpoints of format 1 have no t.

    def _rule(self, w: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        m = self.beta1 * m + (1 - self.beta1) * g
        v = v - (1 - self.beta2) * (g * g) * (v - g * g).sign()
        correction = (1 - self.beta2**self.t) ** 0.5 / (1 - self.beta1**self.t) if self.keras else 1
        return w - self.lr * correction * m / (v.sqrt() + self.eps), m, v


class FedYogi(ComposedStrategy):
    """FedYogi: FedAvg with `Yogi` as the server optimiser.

    Args:
        model: The network whose tensors are the first global weights.
        lr: The server's learning rate.
        beta1: The decay β₁ of the first moment.
        beta2: The constant β₂. The nearer it is to 1, the more slowly the second moment changes.
        eps: A constant that is added to the square root of the second moment.
        keras: Whether to step as Reddi et al.'s code does. The second moment then starts at 0 and
            not at eps², and the learning rate is corrected for bias.
        **options: Passed on to `ComposedStrategy`. They may not include `optimizer`.
    """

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
