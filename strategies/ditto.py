"""Ditto's server (Li et al., arXiv 2012.04221): FedAvg. It only tells the clients λ, as `lam`."""

from typing import Any

from flwr.common import Scalar
from torch import nn

from strategies.fedavg import FedAvg


class Ditto(FedAvg):
    def __init__(self, model: nn.Module, *, lam: float = 0.1, **options: Any) -> None:
        super().__init__(model, **options)
        self.lam = lam

    def client_config(self, server_round: int) -> dict[str, Scalar]:
        return {**super().client_config(server_round), "lam": self.lam}
