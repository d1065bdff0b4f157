"""FedLC, federated learning with logit calibration (Zhang et al. 2022, arXiv 2209.00189).

    w ← Σ n_k w_k / Σ n_k

FedLC is for label skew, where a client's model comes to favour the classes that are common in its
data. During local training, each client lowers the logit of each class by a margin that is larger
for its rarer classes. The clients do so with the term `fedlc`. The server averages as FedAvg does.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples.
"""

from typing import Any

from torch import nn

from clients.methods.fedlc import Calibration, Tau
from strategies.method import Method
from strategies.methods.fedavg import FedAvg


class FedLC(FedAvg):
    """FedLC: FedAvg whose clients train with larger margins for their rare classes.

    Args:
        model: The network whose tensors are the first global weights.
        tau: The size τ of the margins.
        **options: Passed on to `FedAvg`.
    """

    def __init__(self, model: nn.Module, *, tau: Tau = Calibration.tau, **options: Any) -> None:
        super().__init__(model, **options)
        self.add_term(Calibration(tau))


METHOD = Method(
    FedLC,
    summary="Margins for a client's rare classes",
    paper="Zhang et al. 2022, arXiv 2209.00189",
)
