"""FedAvgM, federated averaging with server momentum (Hsu et al. 2019, arXiv 1909.06335).

    g = w − Σ n_k w_k / Σ n_k
    v ← momentum·v + g
    w ← w − lr·v                 with Nesterov: w − lr·(g + momentum·v)

When clients have different data, the average swings from round to round with the clients that are
drawn. FedAvgM smooths this with momentum on the server. It treats the difference g between the
global model and the clients' average as a gradient, and accumulates it in the velocity v, without
dampening.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples. lr is the server's learning rate, and `momentum` is the decay of v.
"""

from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn

from clients.protocol import Tensors
from strategies.composed import ComposedStrategy
from strategies.method import BelowOne, Method, Rate
from strategies.parts import ServerOptimizer

Decay = Annotated[BelowOne, Field(description="The server's momentum.")]
Nesterov = Annotated[bool, Field(description="Nesterov's form of that momentum.")]


class Momentum(ServerOptimizer, name="momentum"):
    """The server optimiser that is SGD with momentum, without dampening.

    For the weights w and the pseudo-gradient g, a step is::

        v ← momentum·v + g
        w ← w − lr·v

    Args:
        lr: The server's learning rate.
        momentum: The decay of the velocity.
        nesterov: Whether to use Nesterov momentum.
    """

    remembered = ("v",)

    def __init__(self, lr: Rate = 1.0, momentum: Decay = 0.9, nesterov: Nesterov = False) -> None:
        self.lr, self.momentum, self.nesterov = lr, momentum, nesterov
        self.v: Tensors = {}
        """The velocity, a decaying sum of the pseudo-gradients."""

    def step(self, weights: Tensors, gradient: Tensors) -> Tensors:
        return self.apply_rule(self._rule, weights, gradient, v=0.0)

    def _rule(self, w: Tensor, g: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        v = self.momentum * v + g
        return w - self.lr * (g + self.momentum * v if self.nesterov else v), v


class FedAvgM(ComposedStrategy):
    """FedAvgM: FedAvg with `Momentum` as the server optimiser.

    Args:
        model: The network whose tensors are the first global weights.
        lr: The server's learning rate.
        momentum: The decay of the velocity.
        nesterov: Whether to use Nesterov momentum.
        **options: Passed on to `ComposedStrategy`. They may not include `optimizer`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        lr: Rate = 1.0,
        momentum: Decay = 0.9,
        nesterov: Nesterov = False,
        **options: Any,
    ) -> None:
        super().__init__(model, optimizer=Momentum(lr, momentum, nesterov), **options)


METHOD = Method(
    FedAvgM,
    summary="Momentum on the server",
    without=("optimizer",),
    paper="Hsu et al. 2019, arXiv 1909.06335",
)
