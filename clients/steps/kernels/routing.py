"""Which layers of a model the C kernels can take over."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.utils import _pair

from clients.steps.kernels.conv_pool import conv_pool
from clients.steps.kernels.winograd import gains_on, takes_filters, winograd
from clients.steps.swap import Forwards, as_written, neighbours, skipped

# Past this a layer's weights leave the processor's cache, which conv_pool does not plan for.
_MOST_POOLED_WEIGHTS = 2**16


def _of_one_client(conv: Any) -> tuple[Tensor, Tensor | None]:
    return conv.weight.unsqueeze(0), conv.bias


def routes(
    model: nn.Module,
    weights: Callable[[Any], tuple[Tensor, Tensor | None]] = _of_one_client,
    otherwise: Callable[[Any, Tensor], Tensor] = as_written,
) -> Forwards:
    """Return a replacement `forward` for each layer that a C kernel can take over.

    Args:
        model: The model to search.
        weights: Gives a convolution's weight and bias, for each client.
        otherwise: Computes a convolution whose maps are too small for the Winograd kernel.
    """

    def pooled(conv: Any, maps: Tensor) -> Tensor:
        return conv_pool(maps, *weights(conv), conv.padding)

    def wide(conv: Any, maps: Tensor) -> Tensor:
        return winograd(maps, *weights(conv)) if gains_on(maps) else otherwise(conv, maps)

    found: Forwards = {layer: wide for layer in model.modules() if _is_wide(layer)}
    for conv, pool in pooled_convolutions(model):
        found |= {conv: pooled, pool: skipped}
    return found


def pooled_convolutions(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield each small convolution with the 2×2 max pooling that follows it.

    A ReLU may lie between the two, because it commutes with max pooling.
    """
    for conv, pool in neighbours(model, nn.ReLU, nn.Identity):
        if _is_small(conv) and _halves(pool):
            yield conv, pool


def _is_small(conv: Any) -> bool:
    return _is_ordinary(conv) and conv.weight.numel() <= _MOST_POOLED_WEIGHTS


def _is_wide(conv: Any) -> bool:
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
