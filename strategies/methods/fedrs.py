"""FedRS, restricted softmax (Li and Zhan, KDD 2021).

    w ← Σ n_k w_k / Σ n_k

FedRS is for clients that lack some classes altogether. Ordinary training on such a client only ever
pushes the outputs for those classes down. FedRS limits the damage by scaling the logits of a
client's absent classes during local training. The clients do so with the term `fedrs`. The server
averages as FedAvg does.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples.
"""

from typing import Any

from torch import nn

from clients.methods.fedrs import Alpha, Restriction
from strategies.method import Method
from strategies.methods.fedavg import FedAvg


class FedRS(FedAvg):
    """FedRS: FedAvg whose clients scale down the logits of the classes that they lack.

    Args:
        model: The network whose tensors are the first global weights.
        alpha: The factor α on the logits of absent classes. 1 leaves them unchanged.
        **options: Passed on to `FedAvg`.
    """

    def __init__(
        self, model: nn.Module, *, alpha: Alpha = Restriction.alpha, **options: Any
    ) -> None:
        super().__init__(model, **options)
        self.add_term(Restriction(alpha))


METHOD = Method(
    FedRS, summary="Logits of absent classes scaled down", paper="Li and Zhan, KDD 2021"
)
