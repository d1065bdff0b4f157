"""FedNTD, not-true distillation (Lee et al. 2022, arXiv 2106.03097).

    w ← Σ n_k w_k / Σ n_k

While a client trains on its own few classes, its model forgets what the global model knew about the
others. FedNTD counters this by distilling the global model's predictions for all classes except an
example's true one. The clients do so with the term `fedntd`. The server averages as FedAvg does.

w is the global model, w_k is the model that client k returns, and n_k is that client's number of
training examples.
"""

from typing import Any

from torch import nn

from clients.methods.fedntd import Beta, Distillation, Tau
from strategies.method import Method
from strategies.methods.fedavg import FedAvg


class FedNTD(FedAvg):
    """FedNTD: FedAvg whose clients distil the global model's logits for the not-true classes.

    Args:
        model: The network whose tensors are the first global weights.
        beta: The weight β of the distillation loss.
        tau: The temperature τ of the distillation.
        **options: Passed on to `FedAvg`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        beta: Beta = Distillation.beta,
        tau: Tau = Distillation.tau,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.add_term(Distillation(beta, tau))


METHOD = Method(
    FedNTD,
    summary="Distils the global model's not-true classes",
    paper="Lee et al. 2022, arXiv 2106.03097",
)
