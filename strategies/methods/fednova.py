"""FedNova, normalised averaging (Wang et al. 2020).

    g = (Σ q_k a_k) · Σ q_k (w − w_k)/a_k        q_k = n_k / Σ_K n_k
    w ← w − lr·g

In FedAvg, a client that takes more local steps moves further, and so pulls the global model harder
towards its own data. FedNova removes this bias. It divides each client's update by the amount of
local training a_k, averages the results, and scales that average by the mean a_k.

Client k reports a_k, which is its number of steps, enlarged to account for its momentum. It returns
the model w_k and has n_k examples. K is the set of clients that are averaged, w is the global
model, g is the pseudo-gradient, and lr is the server's learning rate.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from clients.methods.fednova import FedNovaClient
from clients.protocol import Tensors, Update
from clients.vector import elementwise, pairs
from clients.weights import Role
from strategies.method import Method
from strategies.methods.fedavg import FedAvg
from strategies.parts import Weighting


class _NormalisedAverage(Weighting):
    weighs_by_size = True
    only_reads_updates = True

    def average(self, updates: Iterable[Update], current: Tensors) -> Tensors:
        # A buffer may hold ±inf, from which no difference can be taken. Its mean is the same
        # from any starting point, so start from 0 there.
        (w,) = elementwise(lambda w: [w.double().nan_to_num(0, 0, 0)], current)
        drift = w.zeros()
        trainable = drift.only(self.federation.layout.names(Role.TRAINABLE))
        buffers = drift.only(drift.keys() - trainable.keys())
        examples, steps = 0, 0.0
        for update in updates:
            n_k, a_k = update.examples, float(update.extras["effective_steps"])
            examples, steps = examples + n_k, steps + n_k * a_k
            (moved,) = elementwise(lambda w, w_k: [w - w_k], w, update.tensors)
            for part, weight in ((trainable, n_k / a_k), (buffers, n_k)):
                for summed, move in pairs(part, moved):
                    summed.add_(move, alpha=weight)
        for part, stretch in ((trainable, steps / examples), (buffers, 1.0)):
            for summed, average in pairs(part, w):
                average -= stretch * summed / examples
        return w


class FedNova(FedAvg):
    """The server of FedNova, which normalises each update by the client's number of local steps.

    Args:
        model: The network whose tensors are the first global weights.
        **options: Passed on to `FedAvg`. They may not include `weighting`.
    """

    only_reads_updates = True

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, weighting=_NormalisedAverage(), **options)

    def expected_extras(self) -> Tensors:
        return {"effective_steps": torch.ones((), dtype=torch.float64)}

    def find_fault(self, update: Update) -> str | None:
        fault = super().find_fault(update)
        if fault is None and update.extras["effective_steps"] < 0.5:
            return "it claims to have taken no step"
        return fault


METHOD = Method(
    FedNova,
    FedNovaClient,
    summary="Updates normalised by local steps",
    without=("weighting",),
    paper="Wang et al. 2020",
)
