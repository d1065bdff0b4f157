"""FFA-LoRA (Sun et al. 2024, arXiv 2403.12313).

    B ← Σ p_k B_k,   so that   B A = Σ p_k B_k A

A LoRA adapter adds a multiple of the low-rank product B A to a frozen layer. Averaging both factors
separately is inexact, because the product of the means is not the mean of the products. In FFA-LoRA
all clients share one random A, which never trains. Only B is trained and sent, and its average is
exact.

B_k is the factor that client k returns, and p_k is that client's share of the cohort's examples.
"""

from typing import Any

from torch import nn

from clients.lora import lora_layers
from clients.weights import Role
from strategies.method import Method
from strategies.methods.fedit import FedIT


class FfaLora(FedIT):
    """FFA-LoRA, which freezes the LoRA factor A and averages only the factor B.

    Args:
        model: A network with LoRA adapters.
        **options: Passed on to `FedIT`.

    Raises:
        ValueError: If the model has no LoRA adapters, or if a factor A is not frozen.
    """

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, **options)
        if any(self.layout.roles[layer.a] is not Role.FROZEN for layer in lora_layers(model)):
            raise ValueError("FFA-LoRA never trains A; add '*.lora_A' to model.freeze")


METHOD = Method(
    FfaLora,
    defaults={"model.global_lora": "plain", "model.freeze": ["*.lora_A"]},
    summary="A stays as it began, and B is averaged",
    paper="Sun et al. 2024, arXiv 2403.12313",
)
