"""Which layers of a model the kernels can take over, and handing them over."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn.modules.utils import _pair

from clients.kernels.conv_pool import conv_pool
from clients.kernels.winograd import gains_on, takes_filters, winograd

Routes = dict[nn.Module, Callable[[Any, Tensor], Tensor]]

# Past this a layer's weights leave the processor's cache, which conv_pool does not plan for.
_MOST_POOLED_WEIGHTS = 2**16
_KNOWN: WeakKeyDictionary[nn.Module, Routes] = WeakKeyDictionary()


def routes(model: nn.Module) -> Routes:
    """Each layer that a kernel can take, and what then stands in for its `forward`."""
    found: Routes = {layer: _wide for layer in model.modules() if _is_wide(layer)}
    for conv, pool in pooled_convolutions(model):
        found |= {conv: _pooled, pool: _pooled_already}
    return found


def pooled_convolutions(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Only a `Sequential` shows what follows what. A ReLU between the two commutes with pooling."""
    uses = Counter(layer for _, layer in model.named_modules(remove_duplicate=False))
    for parent in model.modules():
        if type(parent) is nn.Sequential:
            layers = [layer for layer in parent if type(layer) not in (nn.ReLU, nn.Identity)]
            for conv, pool in pairwise(layers):
                if _is_small(conv) and _halves(pool) and uses[conv] == uses[pool] == 1:
                    yield conv, pool


@contextmanager
def routed(model: nn.Module) -> Iterator[None]:
    """Meanwhile the model uses the kernels, be it one client's or a stack's."""
    if model not in _KNOWN:
        _KNOWN[model] = routes(model)
    for layer, forward in _KNOWN[model].items():
        vars(layer)["forward"] = partial(forward, layer)
    try:
        yield
    finally:
        for layer in _KNOWN[model]:
            del layer.forward


def _pooled(conv: Any, maps: Tensor) -> Tensor:
    return conv_pool(maps, *_weights_by_client(conv), _original(conv).padding)


def _pooled_already(pool: Any, maps: Tensor) -> Tensor:
    return maps


def _wide(conv: Any, maps: Tensor) -> Tensor:
    if gains_on(maps):
        return winograd(maps, *_weights_by_client(conv))
    plain: Tensor = type(conv).forward(conv, maps)
    return plain


def _original(layer: nn.Module) -> Any:
    """In a stack, the layer that it stands in for."""
    return getattr(layer, "like", layer)


def _weights_by_client(conv: Any) -> tuple[Tensor, Tensor | None]:
    if _original(conv) is conv:
        return conv.weight.unsqueeze(0), conv.bias
    return conv.own["weight"], conv.own.get("bias")


def _is_small(layer: nn.Module) -> bool:
    conv = _original(layer)
    return _is_ordinary(conv) and conv.weight.numel() <= _MOST_POOLED_WEIGHTS


def _is_wide(layer: nn.Module) -> bool:
    conv = _original(layer)
    return _is_ordinary(conv) and conv.padding == (1, 1) and takes_filters(conv.weight.shape)


def _is_ordinary(conv: nn.Module) -> bool:
    return (
        type(conv) is nn.Conv2d
        and (conv.stride, conv.dilation, conv.groups) == ((1, 1), (1, 1), 1)
        and conv.padding_mode == "zeros"
        and not isinstance(conv.padding, str)
    )


def _halves(pool: nn.Module) -> bool:
    if type(pool) is not nn.MaxPool2d or pool.ceil_mode or pool.return_indices:
        return False
    window = [_pair(size) for size in (pool.kernel_size, pool.stride, pool.padding, pool.dilation)]
    return window == [(2, 2), (2, 2), (0, 0), (1, 1)]
