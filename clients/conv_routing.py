"""Which layers of a model `conv_pool` can take over, and handing them to it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, pairwise
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn.modules.utils import _pair

from clients.conv_pool import conv_pool

# Past this a layer's weights leave the processor's cache, and oneDNN's blocking wins.
_MOST_WEIGHTS = 2**16
_PAIRS: WeakKeyDictionary[nn.Module, list[list[nn.Module]]] = WeakKeyDictionary()


def pooled_convolutions(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The names of each convolution that the kernel can take, and of its pooling layer.

    Only a `Sequential` shows what follows what. A ReLU between the two commutes with pooling.
    """
    uses = Counter(layer for _, layer in model.named_modules(remove_duplicate=False))
    for path, parent in model.named_modules():
        if type(parent) is nn.Sequential:
            layers = [
                (f"{path}.{name}".lstrip("."), layer)
                for name, layer in parent._modules.items()
                if layer is not None and type(layer) not in (nn.ReLU, nn.Identity)
            ]
            for (first, conv), (second, pool) in pairwise(layers):
                if _fits(conv, pool) and uses[conv] == uses[pool] == 1:
                    yield first, second


@contextmanager
def routed(model: nn.Module) -> Iterator[None]:
    """Meanwhile the model uses the kernel, be it one client's or a stack's."""
    if model not in _PAIRS:
        _PAIRS[model] = [[*map(model.get_submodule, pair)] for pair in pooled_convolutions(model)]
    for conv, pool in _PAIRS[model]:
        vars(conv)["forward"] = partial(_pooled, conv)
        vars(pool)["forward"] = lambda maps: maps
    try:
        yield
    finally:
        for layer in chain.from_iterable(_PAIRS[model]):
            del layer.forward


def _pooled(conv: Any, maps: Tensor) -> Tensor:
    if hasattr(conv, "like"):
        return conv_pool(maps, conv.own["weight"], conv.own.get("bias"), conv.like.padding)
    return conv_pool(maps, conv.weight.unsqueeze(0), conv.bias, conv.padding)


def _fits(conv: nn.Module, pool: nn.Module) -> bool:
    conv = getattr(conv, "like", conv)  # In a stack, the layer that it stands in for.
    if type(conv) is not nn.Conv2d or type(pool) is not nn.MaxPool2d:
        return False
    window = [_pair(size) for size in (pool.kernel_size, pool.stride, pool.padding, pool.dilation)]
    return (
        window == [(2, 2), (2, 2), (0, 0), (1, 1)]
        and not (pool.ceil_mode or pool.return_indices or isinstance(conv.padding, str))
        and (conv.stride, conv.dilation, conv.groups) == ((1, 1), (1, 1), 1)
        and conv.padding_mode == "zeros"
        and conv.weight.numel() <= _MOST_WEIGHTS
    )
