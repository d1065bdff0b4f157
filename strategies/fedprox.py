"""The two baselines of the FedCM paper that differ from FedAvg in sampling and weighting."""

from typing import Any

from torch import nn

from strategies.fedavg import FedAvg
from strategies.parts import Sampler, Weighting


class FedProx(FedAvg):
    """Li et al., arXiv 1812.06127.

    Clients are drawn with replacement by size, each minimises F_k(w_k) + (μ/2)‖w_k − w‖², and
    the server takes their plain mean.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        mu: float = 0.1,
        sampler: str | Sampler = "weighted",
        weighting: str | Weighting = "equal",
        **options: Any,
    ) -> None:
        super().__init__(model, mu=mu, sampler=sampler, weighting=weighting, **options)


class FedPdp(FedAvg):
    """Li et al., arXiv 1907.02189: uniform draws, and w ← (N/|K|) Σ_K p_k w_k."""

    def __init__(
        self, model: nn.Module, *, weighting: str | Weighting = "pdp", **options: Any
    ) -> None:
        super().__init__(model, weighting=weighting, **options)
