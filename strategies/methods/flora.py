"""FLoRA (Wang et al. 2024, arXiv 2409.05976).

    each client starts a fresh adapter of its own rank:   A ~ U(±1/√inputs),   B = 0
    Δ ← Δ + Σ p_k s_k B_k A_k

FLoRA aggregates LoRA adapters exactly, even if their ranks differ. In each round the clients train
new adapters. The server adds the weighted sum of their products to Δ, the accumulated change of a
layer's base weights.

Client k returns the factors A_k and B_k. Its adapter has the rank r_k and the scale s_k, and p_k is
its share of the cohort's examples. U is the uniform distribution, and "inputs" is the layer's
number of inputs.

The sum equals the product of the clients' stacked factors, which have the rank Σ r_k. The global
model's own adapters stay at B = 0. A classifier's head is averaged.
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
    """FLoRA, which merges the clients' LoRA adapters, of any ranks, into the base weights.

    Args:
        model: A network with LoRA adapters, built with `model.global_lora: merged`.
        **options: Passed on to `ComposedStrategy`. The weighting must be "equal" or "samples". A
            filter and a server optimiser are refused.

    Raises:
        ValueError: If the model has no such adapters, or if a factor is frozen or local.
    """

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
