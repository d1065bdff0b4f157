"""Which layers of a model the fused GroupNorm can take over."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from clients.residual import Residual
from clients.steps.swap import Forwards, as_written, neighbours, skipped

# A group's channels at one pixel must fit in a program's registers.
_WIDEST_GROUP = 4096


def fused_norms(model: nn.Module) -> Forwards:
    found: Forwards = {layer: _norm for layer in model.modules() if _is_taken(layer)}
    for norm, after in neighbours(model):
        if norm in found and type(after) is nn.ReLU:
            found |= {norm: partial(_norm, relu=True), after: skipped}
    for block in model.modules():
        as_declared = isinstance(block, Residual) and type(block).forward is Residual.forward
        if as_declared and block.get_submodule("residual")[-1] in found:  # type: ignore[index]
            found[block] = _block
    return found


def _is_taken(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.GroupNorm
        and layer.weight is not None
        and layer.bias is not None
        and layer.num_channels // layer.num_groups <= _WIDEST_GROUP
    )


def _norm(layer: Any, maps: Tensor, shortcut: Tensor | None = None, relu: bool = False) -> Tensor:
    if maps.ndim == 4 and maps.shape[1] == layer.num_channels:
        # Triton is slow to import, and missing from some builds of torch.
        from clients.steps.kernels.group_norm import group_norm

        groups, weight, bias = layer.num_groups, layer.weight, layer.bias
        return group_norm(maps, groups, weight, bias, layer.eps, shortcut, relu)
    plain = as_written(layer, maps)
    summed = plain if shortcut is None else plain + shortcut
    return summed.relu() if relu else summed


def _block(block: Residual, maps: Tensor) -> Tensor:
    *layers, norm = block.residual
    inner = maps
    for layer in layers:
        inner = layer(inner)
    return _norm(norm, inner, block.shortcut(maps), relu=True)
