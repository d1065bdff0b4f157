"""q-FFL, fair federated learning, solved by q-FedAvg (Li et al. 2020, arXiv 1905.10497).

    Δ_k = F_k^q · (w − w_k)/η
    h_k = q·F_k^(q−1) · ‖(w − w_k)/η‖² + F_k^q/η
    w ← w − Σ_S Δ_k / Σ_S h_k

A model that is good on average can still serve some clients badly. q-FFL makes clients with a high
loss count for more, so that the model's quality is more even across clients. The larger q is, the
more they count, and q = 0 gives the plain mean.

w is the global model, S is the round's cohort, and w_k is the model that client k returns. F_k is
the loss of w on that client's data, plus 1e-10, and η is the clients' learning rate. Δ_k is the
client's weighted update, and the sum of the h_k sets the length of the step.

Clients are drawn in proportion to their numbers of examples, without replacement. Buffers, such as
batch-norm statistics, take the mean that is weighted by F_k^q.
"""

from collections.abc import Iterable
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor, nn

from clients.methods.qffl import QFflClient
from clients.protocol import Tensors, Update
from clients.vector import Vector, pairs, squared_distance
from clients.weights import Role
from strategies.method import Method
from strategies.methods.fedavg import FedAvg
from strategies.parts import Sampler
from strategies.parts.weightings import WeightedMean
from strategies.screening import NotFinite

# Within these limits F_k^q neither overflows a float64 nor vanishes.
Q = Annotated[float, Field(ge=0, le=20, description="q-FFL's q. 0 is the plain mean.")]
_LARGEST_LOSS = 1e10


class _Fair(WeightedMean):
    only_reads_updates = True

    def __init__(self, q: float) -> None:
        self.q = q

    def weight(self, update: Update) -> float:
        return float(_loss(update) ** self.q)

    def average(self, updates: Iterable[Update], current: Tensors) -> Tensors:
        w = Vector.of(current).only(self.federation.layout.names(Role.TRAINABLE))
        distinct = w.only(w.keys() - self.federation.layout.twins)
        weights: list[float] = []
        curvatures: list[Tensor] = []

        def measured(update: Update) -> Update:
            slope = self.q * _loss(update) ** (self.q - 1) / float(update.extras["rate"])
            weights.append(self.weight(update))
            curvatures.append(slope * squared_distance(distinct, update.tensors))
            return update

        # η·Σ h_k is the sum of the weights and the curvatures, so the step falls short of the mean.
        mean = super().average(map(measured, updates), current)
        curvature = torch.stack(curvatures).sum()
        for old, new in pairs(w, mean):
            new.add_(curvature / (curvature + sum(weights)) * (old - new))
        return mean


def _loss(update: Update) -> float:
    return float(update.extras["loss"]) + 1e-10


class QFfl(FedAvg):
    """The server of q-FFL, a fair method in which clients with a high loss count for more.

    Args:
        model: The network whose tensors are the first global weights.
        q: The power of its loss by which a client is weighted. 0 gives the plain mean.
        sampler: How each round's clients are drawn, as a name or a `Sampler`.
        **options: Passed on to `FedAvg`. They may not include `weighting`.
    """

    only_reads_updates = True

    def __init__(
        self, model: nn.Module, *, q: Q = 1.0, sampler: str | Sampler = "by_size", **options: Any
    ) -> None:
        super().__init__(model, sampler=sampler, weighting=_Fair(q), **options)

    def expected_extras(self) -> Tensors:
        return dict.fromkeys(("loss", "rate"), torch.ones((), dtype=torch.float64))

    def find_fault(self, update: Update) -> str | None:
        if fault := super().find_fault(update):
            return fault
        if update.extras["loss"] > _LARGEST_LOSS:
            return NotFinite(f"its loss is over {_LARGEST_LOSS:g}")
        sound = update.extras["loss"] >= 0 and update.extras["rate"] > 0
        return None if sound else "q-FFL needs a loss of at least 0, and a rate above 0"


METHOD = Method(
    QFfl,
    QFflClient,
    summary="Clients with a high loss count for more",
    without=("weighting",),
    paper="Li et al. 2020, arXiv 1905.10497",
)
