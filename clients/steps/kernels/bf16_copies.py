"""bf16 copies of the large weights, which the SGD step renews as it goes.

Under autocast each step casts the weights down and their gradients up again. That moves three
times the memory that the update itself does.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.steps.swap import Forwards, as_written


class Bf16Copies:
    """The layers compute with bf16 copies, while the float32 weights stay the master values."""

    def __init__(self, model: nn.Module) -> None:
        layers = [layer for layer in model.modules() if _takes_a_copy(layer)]
        weights: list[Any] = [layer.weight for layer in layers]
        self.of: dict[Tensor, Tensor] = {weight: weight.detach().bfloat16() for weight in weights}

        # Not a bound method, because a deep copy of the model would copy it with stale weights.
        def forward(layer: Any, inputs: Tensor) -> Tensor:
            copy = self.of.get(layer.weight)
            if copy is None or not torch.is_autocast_enabled(inputs.device.type):
                return as_written(layer, inputs)
            product = functional.linear if type(layer) is nn.Linear else layer._conv_forward
            outputs: Tensor = product(
                inputs, copy.requires_grad_(layer.weight.requires_grad), layer.bias
            )
            return outputs

        self.forwards: Forwards = dict.fromkeys(layers, forward)

    @torch.no_grad()
    def renew(self) -> None:
        for copy in self.of.values():
            copy.grad = None
        if self.of:
            torch._foreach_copy_(list(self.of.values()), list(self.of))

    def hand_over_gradients(self) -> None:
        """Move the copies' gradients to the weights, for code that reads or changes them there."""
        for weight in self.of:
            weight.grad = self.take_gradient(weight, torch.float32)

    def take_gradient(self, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor | None:
        """Return the sum of the weight's gradient and its copy's, and clear both."""
        copy = self.of[weight]
        own, other, weight.grad, copy.grad = weight.grad, copy.grad, None, None
        if other is None:
            return own
        return other.to(dtype or other.dtype) if own is None else own.add_(other)


def _takes_a_copy(layer: nn.Module) -> bool:
    weight = getattr(layer, "weight", None)
    return (
        type(layer) in (nn.Conv2d, nn.Linear)
        and isinstance(weight, nn.Parameter)
        and weight.dtype == torch.float32
        and (weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last))
    )
