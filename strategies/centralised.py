"""The centralised bound: one client holds everyone's data, and trains every round."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from flwr.common import Scalar
from torch import nn

from strategies.composed import ComposedStrategy
from strategies.parts import Sampler


class _FirstClient(Sampler):
    def sample(self, server_round: int, count: int, rng: np.random.Generator) -> Iterable[int]:
        return [0]


class Centralised(ComposedStrategy):
    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, sampler=_FirstClient(), **options)

    def client_config(self, server_round: int) -> dict[str, Scalar]:
        """The share of all examples that a cohort holds, on average."""
        return {"share": self.clients_per_round / self.clients}
