"""A model's head, and the features that go into it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from clients.batch import Inputs
from clients.examples import Examples
from clients.outputs import logits_of
from clients.promises import declares

_HEAD = "_name_of_head"


def note_head(model: nn.Module, name: str) -> None:
    """Record which layer is the head, for a model that has no layer named `head`."""
    vars(model)[_HEAD] = name


def head_of(model: nn.Module) -> tuple[str, nn.Module]:
    name = "head" if isinstance(getattr(model, "head", None), nn.Module) else vars(model).get(_HEAD)
    if name is None:
        raise ValueError("it needs a model with one last layer; give that layer the name `head`")
    return name, model.get_submodule(name)


def linear_head_of(model: nn.Module) -> tuple[str, nn.Linear]:
    name, head = head_of(model)
    if not isinstance(head, nn.Linear):
        raise ValueError(f"it needs a linear last layer, and {name} is a {type(head).__name__}")
    return name, head


def features_and_logits(model: Any, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Compute a model's features and its logits in one forward pass.

    The features are the input of the model's head, which is its last layer.

    Args:
        model: The model. Its head is the layer named `head`, or the one that the run has found.
        inputs: The inputs of a batch.

    Returns:
        The features and the logits. For a classifier with a linear head, their shapes are (batch,
        features) and (batch, classes).

    Raises:
        ValueError: If the model has no known head.
    """
    # In other models, such as torchvision's, `features` may be only an early stage of `forward`.
    if declares(type(model), "is_head_of_features"):
        features = model.features(inputs)
        return features, model.head(features)
    given: list[Tensor] = []
    with head_of(model)[1].register_forward_pre_hook(lambda _, args: given.append(args[0])):
        logits = logits_of(model, inputs)
    return given[-1], logits


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in evaluation mode, and afterwards give each layer its old mode back."""
    modes = {layer: layer.training for layer in model.modules()}
    try:
        model.eval()
        yield
    finally:
        for layer, mode in modes.items():
            layer.training = mode


@torch.no_grad()
def features_by_class(model: nn.Module, examples: Examples, batch_size: int) -> dict[int, Tensor]:
    """Compute the features of all the examples, and group them by class.

    The model runs in evaluation mode, without gradients and without augmentation.

    Args:
        model: A model that `features_and_logits` accepts.
        examples: Examples with one class each.
        batch_size: The number of examples in a forward pass.

    Returns:
        For each class that occurs, a float64 tensor with one row for each of its examples.
    """
    with evaluating(model):
        batches = examples.in_order(batch_size)
        features = torch.cat([features_and_logits(model, each.inputs)[0] for each in batches])
    labels = examples.own_labels
    return {label: features[labels == label].double() for label in labels.unique().tolist()}
