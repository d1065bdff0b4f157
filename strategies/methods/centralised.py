"""Centralised training, the upper baseline for federated methods.

    w ← argmin Σ p_k F_k(w)

One client holds everyone's training data, and trains a single model w. This shows what is possible
when the data need not stay apart. Each round covers as many examples as an average cohort of a
federated run would.

F_k is the loss on the data of client k, and p_k is that client's share of all examples.
"""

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
    """The server of the centralised baseline, in which client 0 trains on everyone's data.

    A round covers the share `clients_per_round / clients` of all examples in each local epoch.

    Args:
        model: The network whose tensors are the first global weights.
        **options: Passed on to `ComposedStrategy`. They may not include `sampler`.
    """

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, sampler=_FirstClient(), **options)

    def client_settings(self, server_round: int) -> Quota:
        return Quota(self.clients_per_round / self.clients)


METHOD = Method(Centralised, CentralisedClient, summary="One model on everyone's data", keys=())
