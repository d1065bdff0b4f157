"""FedEx-LoRA (Singhal et al. 2025, arXiv 2410.09432).

    A ← mean A_k,   B ← mean B_k
    Δ ← Δ + s · (mean(B_k A_k) − B A)

A LoRA adapter adds s·B A to a layer's frozen base weights W, where A and B are low-rank factors and
s is a fixed scale. Averaging the clients' factors A_k and B_k separately is inexact, because the
product of the means is not the mean of the products. FedEx-LoRA adds that error to Δ, the
accumulated change of the base weights.

So W + Δ + s B A is exactly the mean of the clients' layers. With K clients whose adapters have the
rank r, one round's change of Δ has a rank of at most (K − 1) r.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from clients.protocol import Tensors, Update
from strategies.base import RoundReport
from strategies.lora import BaseChangingStrategy, product_of
from strategies.method import Method
from strategies.own_mean import RunningMean
from strategies.parts import Weighting


class FedExLora(BaseChangingStrategy):
    """FedEx-LoRA, which averages LoRA factors and adds the error of that to the base weights.

    Args:
        model: A network with LoRA adapters, built with `model.global_lora: merged`.
        weighting: How much each client counts, either "equal" or "samples".
        **options: Passed on to `ComposedStrategy`. A filter and a server optimiser are refused.

    Raises:
        ValueError: If the model has no such adapters, if a factor is frozen or local, or if the
            weighting is another one.
    """

    only_reads_updates = True

    def __init__(
        self, model: nn.Module, *, weighting: str | Weighting = "equal", **options: Any
    ) -> None:
        super().__init__(model, weighting=weighting, **options)

    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        mean, products = RunningMean(self.weights), dict[str, Any]()
        for update in self.summed_products(updates, products):
            mean.add(update.tensors, self.weight_of(update))
        averaged = mean.result()
        if not (rank := (len(report.answered) - 1) * self.rank_of(0)):
            return averaged
        residuals = {
            layer.change: products[layer.change] / mean.total - product_of(averaged, layer)
            for layer in self.layers
        }
        return self.with_base_changed(averaged, residuals, rank)


METHOD = Method(
    FedExLora,
    defaults={"model.global_lora": "merged"},
    summary="The error of averaging goes into the base",
    keys=("sampler", "weighting", "mu", "terms"),
    paper="Singhal et al. 2025, arXiv 2410.09432",
)
