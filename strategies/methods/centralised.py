"""The centralised bound: w ← argmin Σ p_k F_k(w), by one client that holds everyone's data."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import nn

from clients.methods.centralised import CentralisedClient, Quota
from strategies.composed import ComposedStrategy
from strategies.method import Method
from strategies.parts import Sampler


class _FirstClient(Sampler):
    def sample(self, server_round: int, count: int, rng: np.random.Generator) -> Iterable[int]:
        return [0]


class Centralised(ComposedStrategy):
    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, sampler=_FirstClient(), **options)

    def client_settings(self, server_round: int) -> Quota:
        return Quota(self.clients_per_round / self.clients)


METHOD = Method(Centralised, CentralisedClient, summary="One model on everyone's data", keys=())
