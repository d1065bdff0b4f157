"""FedIT, federated instruction tuning (Zhang et al. 2023, arXiv 2305.05644).

    A ← Σ p_k A_k,   B ← Σ p_k B_k          p_k is client k's share of the cohort's examples

FedIT fine-tunes a model that is too large to train and send in full. The base weights stay frozen,
and the clients train only LoRA adapters, each of which adds a multiple of the low-rank product B A
to a layer. The server applies FedAvg to the two factors separately.

A and B are the global factors, and A_k and B_k are the factors that client k returns.
"""

from typing import Any

from torch import nn

from strategies.lora import require_adapters
from strategies.method import Method
from strategies.methods.fedavg import FedAvg


class FedIT(FedAvg):
    """FedIT: FedAvg on the two factors of each LoRA adapter.

    Args:
        model: A network with LoRA adapters.
        **options: Passed on to `FedAvg`.

    Raises:
        ValueError: If the model has no LoRA adapters.
    """

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, **options)
        require_adapters(model, type(self).__name__)


METHOD = Method(
    FedIT,
    defaults={"model.global_lora": "plain"},
    summary="Both factors are averaged",
    paper="Zhang et al. 2023, arXiv 2305.05644",
)
