"""FedNova (Wang et al. 2020): clients that take more steps do not pull harder.

    g = (Σ q_k a_k) · Σ q_k (w − w_k)/a_k        q_k = n_k / Σ_K n_k
    w ← w − lr·g

Client k reports a_k: its number of steps, stretched by its momentum.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from clients.protocol import Role, Tensors, Update
from strategies.fedavg import FedAvg
from strategies.parts import Weighting


class _NormalisedAverage(Weighting):
    weighs_by_size = True

    def average(self, updates: Iterable[Update], current: Tensors) -> Tensors:
        trainable = set(self.federation.layout.names(Role.TRAINABLE))
        w = {name: tensor.double() for name, tensor in current.items()}
        drift = {name: torch.zeros_like(tensor) for name, tensor in w.items()}
        examples, steps = 0, 0.0
        for update in updates:
            n_k, a_k = update.examples, float(update.extras["effective_steps"])
            examples, steps = examples + n_k, steps + n_k * a_k
            for name in w:
                weight = n_k / a_k if name in trainable else n_k
                drift[name].add_(w[name] - update.tensors[name], alpha=weight)
        stretch = {name: steps / examples if name in trainable else 1.0 for name in w}
        return {name: w[name] - stretch[name] * drift[name] / examples for name in w}


class FedNova(FedAvg):
    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, weighting=_NormalisedAverage(), **options)

    def expected_extras(self) -> Tensors:
        return {"effective_steps": torch.ones((), dtype=torch.float64)}

    def find_fault(self, update: Update) -> str | None:
        fault = super().find_fault(update)
        if fault is None and update.extras["effective_steps"] < 0.5:
            return "it claims to have taken no step"
        return fault
