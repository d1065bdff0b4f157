"""Swapping a layer's `forward`, which is the only way that we change how a layer computes.

The model keeps its classes, its tensors and their names.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

Forwards = dict[nn.Module, Callable[..., Any]]
"""Maps layers to the functions that replace their `forward`. Each takes the layer first."""


def swap(forwards: Forwards) -> None:
    for layer, forward in forwards.items():
        vars(layer)["forward"] = partial(forward, layer)


@contextmanager
def swapped(forwards: Forwards) -> Iterator[None]:
    before = {layer: vars(layer).get("forward") for layer in forwards}
    swap(forwards)
    try:
        yield
    finally:
        for layer, forward in before.items():
            if forward is None:
                del vars(layer)["forward"]
            else:
                vars(layer)["forward"] = forward


def as_written(layer: nn.Module, inputs: Tensor) -> Tensor:
    outputs: Tensor = type(layer).forward(layer, inputs)
    return outputs


def skipped(layer: nn.Module, inputs: Tensor) -> Tensor:
    return inputs


def neighbours(model: nn.Module, *past: type) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield pairs of layers in which the first only ever feeds the second.

    Layers of the types in `past` may lie between the two. Only a `Sequential` is searched, because
    nothing else shows the order of its layers.
    """
    uses = Counter(layer for _, layer in model.named_modules(remove_duplicate=False))
    for parent in model.modules():
        if type(parent) is nn.Sequential:
            for pair in pairwise(layer for layer in parent if type(layer) not in past):
                if uses[pair[0]] == uses[pair[1]] == 1:
                    yield pair
