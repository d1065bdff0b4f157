"""FLoRA (Wang et al. 2024, arXiv 2409.05976). The clients' adapters are merged into the base.

    each client starts a fresh adapter of its own rank:   A ~ U(±1/√inputs),   B = 0
    Δ ← Δ + Σ p_k s_k B_k A_k

That sum is the product of the stacked factors, whose rank is Σ r_k. The global model's own
adapters stay at B = 0. A classifier's head is averaged.
"""

from collections.abc import Iterator
from typing import Any

import torch

from clients.protocol import Assignment, Tensors, Update, generator
from clients.vector import changing_bytes, frozen_in
from clients.weights import pack
from strategies.base import RoundReport
from strategies.lora import BaseChangingStrategy
from strategies.method import Method
from strategies.own_mean import RunningMean


class FLora(BaseChangingStrategy):
    takes_unlike_networks = True
    only_reads_updates = True

    def client_view(self, server_round: int, client_id: int) -> Tensors:
        rng = generator(self.seed, "flora", server_round, client_id)
        form, fresh = self.update_form(client_id), Tensors()
        for layer in self.layers:
            a, b = form[layer.a], form[layer.b]
            drawn = rng.uniform(-1, 1, a.shape) / a.shape[1] ** 0.5
            fresh |= {layer.a: torch.from_numpy(drawn).to(a), layer.b: torch.zeros_like(b)}
        return pack({**self.weights, **fresh}, self.layout, frozen_in(self.weights))

    def bytes_of_view(self, assignment: Assignment) -> int:
        """A fresh adapter follows from the seed, so it need not travel."""
        return changing_bytes(self.besides_factors())

    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        head, products = RunningMean(self.besides_factors()), dict[str, Any]()
        for update in self.summed_products(updates, products):
            head.add(update.tensors, self.weight_of(update))
        steps = {name: summed / head.total for name, summed in products.items()}
        return self.with_base_changed(head.result(), steps, sum(map(self.rank_of, report.answered)))


METHOD = Method(
    FLora,
    defaults={"model.global_lora": "merged"},
    summary="Adapters of any ranks are merged into the base",
    keys=("sampler", "weighting", "mu", "terms"),
    paper="Wang et al. 2024, arXiv 2409.05976",
)
