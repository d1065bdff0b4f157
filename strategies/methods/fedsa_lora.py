"""FedSA-LoRA (Guo et al. 2025, arXiv 2410.01463). Both factors train, but only A is shared.

    A ← Σ p_k A_k

B stays with its client, and so does a classifier's head. There is no global model.
"""

from typing import Any

from torch import nn

from clients.lora import lora_layers
from clients.weights import Role
from strategies.method import Method
from strategies.methods.fedit import FedIT


class FedSaLora(FedIT):
    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(model, **options)
        if any(self.layout.roles[layer.b] is not Role.LOCAL for layer in lora_layers(model)):
            raise ValueError("FedSA-LoRA keeps B with the client; add '*.lora_B' to model.local")


METHOD = Method(
    FedSaLora,
    defaults={"model.global_lora": "plain", "model.local": ["all_but_lora_a"]},
    summary="A is averaged, and B stays with the client",
    paper="Guo et al. 2025, arXiv 2410.01463",
)
