"""FedSAM, federated sharpness-aware minimisation (Qu et al. 2022, arXiv 2206.02618).

    w ← Σ n_k w_k / Σ n_k

FedSAM steers local training towards flat minima, with the aim that models trained on different data
still average well. In each local step, a client takes the gradient at a point a little way uphill
from its weights. The clients do so with the term `fedsam`. The server averages as FedAvg does.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples.
"""

from typing import Any

from torch import nn

from clients.methods.fedsam import Rho, Sharpness
from strategies.method import Method
from strategies.methods.fedavg import FedAvg


class FedSam(FedAvg):
    """FedSAM: FedAvg whose clients take sharpness-aware steps.

    Args:
        model: The network whose tensors are the first global weights.
        rho: The distance ρ uphill at which each step's gradient is taken.
        **options: Passed on to `FedAvg`.
    """

    def __init__(self, model: nn.Module, *, rho: Rho = Sharpness.rho, **options: Any) -> None:
        super().__init__(model, **options)
        self.add_term(Sharpness(rho))


METHOD = Method(
    FedSam, summary="Sharpness-aware local steps", paper="Qu et al. 2022, arXiv 2206.02618"
)
