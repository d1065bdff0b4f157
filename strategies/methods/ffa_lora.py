"""FFA-LoRA (Sun et al. 2024, arXiv 2403.12313). All clients share one random A, which never trains.

B ← Σ p_k B_k,   so that   B A = Σ p_k B_k A
"""

from typing import Any

from torch import nn

from clients.lora import lora_layers
from clients.weights import Role
from strategies.method import Method
from strategies.methods.fedit import FedIT


class FfaLora(FedIT):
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
