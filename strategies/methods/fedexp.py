"""FedExP (Jhunjhunwala et al. 2023, arXiv 2301.09604), in the form of its authors' code.

    Δ_k = w_k − w,   Δ = Σ q_k Δ_k                     q_k = n_k / Σ_K n_k
    η = max(1, Σ q_k‖Δ_k‖² / (2(‖Δ‖² + |K|·eps)))
    w ← w + η·Δ

When the clients' updates point in different directions, their average is short and FedAvg moves
slowly. FedExP therefore chooses the server's learning rate η anew in each round. The more the
updates disagree, the larger η is, and it is never below 1.

w is the global model, and K is the set of clients that are averaged. Client k returns w_k and has
n_k examples, so Δ_k is its update and q_k is its weight. eps keeps η bounded when the average
update Δ is near 0.

The steps oscillate, so the mean of the last two global models is evaluated and saved. Buffers, such
as batch-norm statistics, are only averaged.
"""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from clients.protocol import Tensors, Update
from clients.vector import Vector, pairs, squared_distance
from clients.weights import Role
from strategies.base import RoundReport
from strategies.method import Method, Positive
from strategies.methods.fedavg import FedAvg
from strategies.parts.weightings import Samples

Eps = Annotated[Positive, Field(description="Under fedexp, it bounds the server's rate.")]
Smoothed = Annotated[bool, Field(description="Score the mean of the last two global models.")]


class Extrapolated(Samples, name="fedexp"):
    """FedExP's weighting, which lengthens the average update when the clients disagree.

    With w for the global model, Δ_k for the update of a kept client k in K, and q_k for its share
    of their examples, the result is w + η·Δ, where::

        Δ = Σ q_k Δ_k
        η = max(1, Σ q_k‖Δ_k‖² / (2(‖Δ‖² + |K|·eps)))

    Args:
        eps: A constant that keeps η bounded when Δ is near 0.
    """

    rate: Tensor | float = 1.0
    """The factor η of the latest round."""
    only_reads_updates = True

    def __init__(self, eps: Eps = 1e-3) -> None:
        self.eps = eps

    def average(self, updates: Iterable[Update], current: Tensors) -> Tensors:
        w = Vector.of(current).only(self.federation.layout.names(Role.TRAINABLE))
        distinct = w.only(w.keys() - self.federation.layout.twins)
        lengths: list[Tensor] = []
        sizes: list[int] = []

        def measured(update: Update) -> Update:
            lengths.append(update.examples * squared_distance(distinct, update.tensors))
            sizes.append(update.examples)
            return update

        mean = super().average(map(measured, updates), current)
        agreement = squared_distance(distinct, mean) + len(sizes) * self.eps
        self.rate = (torch.stack(lengths).sum() / sum(sizes) / (2 * agreement)).clamp(min=1)
        for old, new in pairs(w, mean):
            new.add_((self.rate - 1) * (new - old))
        return mean


class FedExP(FedAvg):
    """FedExP, whose server takes a longer step when the clients' updates disagree.

    The server's learning rate in each round is logged as `server_rate`.

    Args:
        model: The network whose tensors are the first global weights.
        eps: A constant that keeps that learning rate bounded. See `Extrapolated`.
        smoothed: Whether to evaluate and save the mean of the last two global models, and not the
            last one alone.
        **options: Passed on to `FedAvg`. They may not include `weighting`.
    """

    remembered = ("previous",)
    weighting: Extrapolated
    only_reads_updates = True

    def __init__(
        self, model: nn.Module, *, eps: Eps = 1e-3, smoothed: Smoothed = True, **options: Any
    ) -> None:
        super().__init__(model, weighting=Extrapolated(eps), **options)
        self.smoothed = smoothed
        self.previous: Tensors = {}
        """The trainable tensors from before the latest step, if `smoothed`, from round 2 on."""

    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        if self.smoothed and server_round > 1:
            self.previous = {name: self.weights[name] for name in self.layout.names(Role.TRAINABLE)}
        weights = super().combine(server_round, updates, report)
        report.log("server_rate", float(self.weighting.rate))
        return weights

    def model_to_score(self, server_round: int) -> Tensors:
        if not self.previous:
            return self.weights
        mean = Vector.clone_of(self.weights)
        for before, w in pairs(self.previous, mean):
            w.add_(before).div_(2)
        return mean


METHOD = Method(
    FedExP,
    summary="A longer server step where clients disagree",
    without=("weighting", "lr", "optimizer"),
    paper="Jhunjhunwala et al. 2023, arXiv 2301.09604",
)
