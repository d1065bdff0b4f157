"""FedSA-LoRA (Guo et al. 2025, arXiv 2410.01463).

    A ← Σ p_k A_k

FedSA-LoRA fine-tunes a large model into a personal model for each client. A LoRA adapter adds a
multiple of the low-rank product B A to a frozen layer. The clients train both factors, but share
only A. B stays with its client, and so does a classifier's head. There is therefore no global
model.

A_k is the factor that client k returns, and p_k is that client's share of the cohort's examples.
"""

from typing import Any

from torch import nn

from clients.lora import lora_layers
from clients.weights import Role
from strategies.method import Method
from strategies.methods.fedit import FedIT


class FedSaLora(FedIT):
    """FedSA-LoRA, which averages the LoRA factor A and leaves the factor B with each client.

    Args:
        model: A network with LoRA adapters.
        **options: Passed on to `FedIT`.

    Raises:
        ValueError: If the model has no LoRA adapters, or if a factor B is not local.
    """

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
