"""FedDecorr (Shi et al. 2023, arXiv 2210.00226).

    w ← Σ n_k w_k / Σ n_k

A model that trains on skewed data can come to use only a few directions of its feature space.
FedDecorr counters this with a penalty on the correlations between features, which the clients add
to their loss as the term `feddecorr`. The server averages as FedAvg does.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples.
"""

from typing import Any

from torch import nn

from clients.methods.feddecorr import Beta, Decorrelation
from strategies.method import Method
from strategies.methods.fedavg import FedAvg


class FedDecorr(FedAvg):
    """FedDecorr: FedAvg whose clients add a penalty on correlated features to their loss.

    Args:
        model: The network whose tensors are the first global weights.
        beta: The weight β of that penalty.
        **options: Passed on to `FedAvg`.
    """

    def __init__(
        self, model: nn.Module, *, beta: Beta = Decorrelation.beta, **options: Any
    ) -> None:
        super().__init__(model, **options)
        self.add_term(Decorrelation(beta))


METHOD = Method(
    FedDecorr, summary="A penalty on correlated features", paper="Shi et al. 2023, arXiv 2210.00226"
)
