"""MOON's server (Li et al., arXiv 2103.16257): FedAvg. Its `mu` weighs the contrastive term."""

from typing import Any

from flwr.common import Scalar
from torch import nn

from strategies.fedavg import FedAvg


class Moon(FedAvg):
    def __init__(
        self, model: nn.Module, *, mu: float = 1.0, tau: float = 0.5, **options: Any
    ) -> None:
        super().__init__(model, **options)
        self.contrast, self.tau = mu, tau

    def client_config(self, server_round: int) -> dict[str, Scalar]:
        return {"contrast": self.contrast, "tau": self.tau}
