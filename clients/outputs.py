"""Calling a model, and finding the logits among whatever it returns."""

import inspect
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import cache
from typing import Any

from torch import Tensor, nn

from clients.batch import Inputs, tensors_in

_CLASSES = "_classes_to_score"
_AXES_OF_MAPS = 4  # N×classes×H×W


def expect_classes(model: nn.Module, classes: int, axes: int = 2) -> None:
    vars(model)[_CLASSES] = classes, axes


def call(model: nn.Module, inputs: Inputs) -> Any:
    """Run the model. A dictionary of inputs is passed as keywords if `forward` accepts its keys."""
    if isinstance(inputs, Mapping) and _takes_keywords(type(model).forward, tuple(inputs)):
        return model(**inputs)
    return model(inputs)


@cache
def _takes_keywords(forward: Any, names: tuple[str, ...]) -> bool:
    try:
        inspect.signature(forward).bind(None, **dict.fromkeys(names))
    except TypeError:
        return False
    return True


def logits_of(model: nn.Module, inputs: Inputs) -> Tensor:
    output = call(model, inputs)
    if not isinstance(output, Tensor):
        if not (found := likely_logits(model, output)):
            raise ValueError(f"it returns a {type(output).__name__} with no score for each class")
        output = found[0]
    # A model that ends in squeeze() loses the axis of a batch of one.
    return output.reshape(1, -1) if output.ndim < 2 and len(tensors_in(inputs)[0]) == 1 else output


def likely_logits(model: nn.Module, output: Any) -> list[Tensor]:
    """Find the tensors in a model's output that may be its logits.

    These are the tensors named `logits`, or else the narrowest that have a column for each class.
    """
    named, (classes, axes) = list(_tensors("", output)), vars(model).get(_CLASSES, (0, 2))
    if stated := [tensor for name, tensor in named if name == "logits"]:
        return stated
    axis = 1 if axes == _AXES_OF_MAPS else -1
    fitting = [t for _, t in named if t.ndim == axes and t.shape[axis] >= classes]
    narrowest = min((t.shape[axis] for t in fitting), default=0)
    return [t for t in fitting if not classes or t.shape[axis] == narrowest]


def _tensors(name: Any, value: Any) -> Iterator[tuple[Any, Tensor]]:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif is_dataclass(value) and not isinstance(value, Mapping):
        value = vars(value)
    if isinstance(value, Tensor) and value.is_floating_point():
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(key, item)
