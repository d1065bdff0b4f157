"""FedIT (Zhang et al. 2023, arXiv 2305.05644): FedAvg on the two factors of each LoRA adapter.

A ← Σ p_k A_k,   B ← Σ p_k B_k          p_k is client k's share of the cohort's examples
"""

from typing import Any

from torch import nn

from strategies.lora import require_adapters
from strategies.method import Method
from strategies.methods.fedavg import FedAvg


class FedIT(FedAvg):
    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, **options)
        require_adapters(model, type(self).__name__)


METHOD = Method(
    FedIT,
    defaults={"model.global_lora": "plain"},
    summary="Both factors are averaged",
    paper="Zhang et al. 2023, arXiv 2305.05644",
)
