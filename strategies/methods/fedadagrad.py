"""FedAdagrad (Reddi et al. 2021, arXiv 2003.00295, algorithm 2).

    g = w − Σ n_k w_k / Σ n_k
    m ← β₁m + (1 − β₁)g
    v ← v + g²                           v starts at eps², as the paper asks; Flower's at 0
    w ← w − lr · m / (√v + eps)

The server treats the difference g between the global model and the clients' average as a gradient,
and takes an Adagrad step with it. Each parameter thus gets its own step size, which shrinks as that
parameter's squared gradients add up in v.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples. m is a moving average of g with the decay β₁ (`beta1`). lr is the server's
learning rate, and eps keeps the denominator above 0.

`keras=True` follows the authors' code, in which v starts at 0.
"""

from typing import Any

from torch import Tensor, nn

from clients.protocol import Tensors
from strategies.composed import ComposedStrategy
from strategies.method import Beta1, Eps, Keras, Method, Rate
from strategies.parts import ServerOptimizer


class Adagrad(ServerOptimizer, name="adagrad"):
    """The Adagrad server optimiser, in the form of Reddi et al. 2021.

    For the weights w and the pseudo-gradient g, a step is::

        m ← β₁m + (1 − β₁)g
        v ← v + g²
        w ← w − lr · m / (√v + eps)

    Args:
        lr: The server's learning rate.
        beta1: The decay β₁ of the first moment.
        eps: A constant that is added to the square root of the second moment.
        keras: Whether the second moment starts at 0, as in Reddi et al.'s code, and not at eps².
    """

    remembered = ("m", "v")

    def __init__(
        self, lr: Rate = 0.01, beta1: Beta1 = 0.0, eps: Eps = 1e-3, keras: Keras = False
    ) -> None:
        self.lr, self.beta1, self.eps, self.keras = lr, beta1, eps, keras
        self.m: Tensors = {}
        """The first moment, a moving average of the pseudo-gradients."""
        self.v: Tensors = {}
        """The starting value plus the sum of the squared pseudo-gradients."""

    def step(self, weights: Tensors, gradient: Tensors) -> Tensors:
        return self.apply_rule(
            self._rule, weights, gradient, m=0.0, v=0.0 if self.keras else self.eps**2
        )

    def _rule(self, w: Tensor, g: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        m, v = self.beta1 * m + (1 - self.beta1) * g, v + g * g
        return w - self.lr * m / (v.sqrt() + self.eps), m, v


class FedAdagrad(ComposedStrategy):
    """FedAdagrad: FedAvg with `Adagrad` as the server optimiser.

    Args:
        model: The network whose tensors are the first global weights.
        lr: The server's learning rate.
        beta1: The decay β₁ of the first moment.
        eps: A constant that is added to the square root of the second moment.
        keras: Whether the second moment starts at 0, as in Reddi et al.'s code, and not at eps².
        **options: Passed on to `ComposedStrategy`. They may not include `optimizer`.
    """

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
