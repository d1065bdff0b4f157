"""FedDyn, federated learning with dynamic regularisation (Acar et al., arXiv 2111.04264).

    h ← h − (α/N) Σ_S (w_k − w)
    w ← mean_S w_k − h/α

When clients have different data, each drifts towards the minimum of its own loss, and the mean of
those minima is not the minimum of the global loss. FedDyn gives each client a regulariser that
changes from round to round to cancel this drift. The server keeps a matching correction h, which
starts at 0, and applies it to the clients' mean.

w is the global model, S is the round's cohort, and w_k is the model that client k returns. N is the
number of all clients. α (`alpha`) is the strength of the regulariser, and is not scaled by client
size.
"""

from typing import Annotated, Any

from pydantic import Field
from torch import Tensor, nn

from clients.methods.feddyn import FedDynClient
from clients.protocol import Tensors, Update
from strategies.composed import ComposedStrategy
from strategies.method import Method, Positive
from strategies.parts import ServerOptimizer

Alpha = Annotated[Positive, Field(description="FedDyn's α.")]


class _DynamicStep(ServerOptimizer):
    remembered = ("h",)

    def __init__(self, alpha: float) -> None:
        self.alpha, self.answers = alpha, 0
        self.h: Tensors = {}

    def step(self, weights: Tensors, gradient: Tensors) -> Tensors:
        # g = w − mean_S w_k, so Σ_S (w_k − w) = −|S|·g.
        share, self.answers = self.answers / len(self.federation.sizes), 0

        def rule(w: Tensor, g: Tensor, h: Tensor) -> tuple[Tensor, ...]:
            h = h + self.alpha * share * g
            return w - g - h / self.alpha, h

        return self.apply_rule(rule, weights, gradient, h=0.0)


class FedDyn(ComposedStrategy):
    """The server of FedDyn, which corrects client drift by dynamic regularisation.

    Args:
        model: The network whose tensors are the first global weights.
        alpha: The strength α of the regulariser. The clients get it as `mu`.
        **options: Passed on to `ComposedStrategy`. They may not include any of the four parts, or
            `mu`.

    Raises:
        ValueError: If a `sampler` or a `filter` is given.
    """

    optimizer: _DynamicStep
    only_reads_updates = True

    def __init__(self, model: nn.Module, *, alpha: Alpha = 0.01, **options: Any) -> None:
        if options.keys() & {"sampler", "filter"}:
            raise ValueError(
                "FedDyn takes no sampler or filter: each drawn client must count exactly once"
            )
        super().__init__(
            model, weighting="equal", optimizer=_DynamicStep(alpha), mu=alpha, **options
        )

    def observe(self, update: Update) -> None:
        self.optimizer.answers += 1


METHOD = Method(
    FedDyn,
    FedDynClient,
    summary="Dynamic regularisation",
    keys=("alpha",),
    paper="Acar et al., arXiv 2111.04264",
)
