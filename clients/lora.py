"""The LoRA adapters of a model, as peft lays them out (Hu et al. 2021).

    y = W x + Δ x + s · B A x        A is rank × inputs, and B is outputs × rank

W is a layer's base weight, A and B are the adapter's factors, and s is its scale. Δ is a change of
the base weight, and exists only if a method makes such a change. Δ is float32 whatever the dtype of
W, because a narrower dtype would round so small a change away.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

BASE_CHANGE = "base_change"


@dataclass(frozen=True)
class LoraLayer:
    """The names of an adapted layer's tensors in the `state_dict`, and the adapter's scale s."""

    path: str
    a: str
    b: str
    scale: float

    @property
    def change(self) -> str:
        return f"{self.path}.{BASE_CHANGE}"


def has_adapters(model: nn.Module) -> bool:
    return any(hasattr(layer, "lora_A") for layer in model.modules())


def lora_layers(model: nn.Module) -> list[LoraLayer]:
    """List the adapted layers. Raises `ValueError` if an adapter's effect is not s · B A."""
    found = []
    layer: Any
    for path, layer in model.named_modules():
        if not hasattr(layer, "lora_A"):
            continue
        factors: Any = layer.lora_A if isinstance(layer.lora_A, nn.ModuleDict) else {}
        name = next(iter(factors), "")
        is_plain = len(factors) == 1 and isinstance(factors[name], nn.Linear)
        if not is_plain or layer.use_dora.get(name) or layer.lora_B[name].bias is not None:
            raise ValueError(f"it needs peft's plain LoRA on linear layers, and {path} has another")
        a, b = (f"{path}.lora_{factor}.{name}.weight" for factor in "AB")
        found.append(LoraLayer(path, a, b, float(layer.scaling[name])))
    return found


def add_base_change(model: nn.Module) -> None:
    """Give each adapted layer its Δ, which starts at zero."""
    for each in lora_layers(model):
        a, b, layer = *map(model.get_parameter, (each.a, each.b)), model.get_submodule(each.path)
        layer.register_buffer(BASE_CHANGE, torch.zeros(len(b), a.shape[1], device=a.device))
        layer.register_forward_hook(_with_change)


def _with_change(layer: nn.Module, inputs: tuple[Tensor, ...], outputs: Tensor) -> Tensor:
    change = getattr(layer, BASE_CHANGE)
    return (outputs + functional.linear(inputs[0].to(change.dtype), change)).to(outputs.dtype)
