"""One local step, for one client or for a stack of them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from clients.context import Context
from clients.examples import Batch
from clients.optimiser import LocalOptimiser, clip_gradients
from clients.settings import LocalTraining


class Objective(Protocol):
    settings: LocalTraining

    def loss(self, ctx: Context, batch: Batch) -> Tensor: ...

    def adjust_gradients(self, ctx: Context) -> None: ...


def take_step(
    objective: Objective, ctx: Context, batch: Batch, optimiser: LocalOptimiser
) -> Tensor:
    """Gradient, proximal term, clipping, the method's correction, update. Returns the loss."""
    settings = objective.settings
    losses = []
    for part, share in _micro_batches(batch, settings.micro_batches):
        with _lone_values_allowed(ctx.model) if part.labels.numel() == 1 else nullcontext():
            loss = objective.loss(ctx, part)
        if share is not None:
            loss = loss * share
        (loss.sum() if loss.ndim else loss).backward()
        losses.append(loss.detach())
    with torch.no_grad():
        # FedProx (Li et al., arXiv 1812.06127): the gradient of (μ/2)‖w_k − w‖².
        if mu := float(ctx.config.get("mu", 0.0)):
            for name, value, gradient in ctx.gradients():
                if name in ctx.received:
                    gradient.add_(value - ctx.received[name], alpha=mu)
        if settings.clip_norm is not None:
            gradients = [gradient for _, _, gradient in ctx.gradients()]
            clip_gradients(gradients, settings.clip_norm, batch.labels.ndim - 1)
        objective.adjust_gradients(ctx)
    optimiser.step(ctx.parameters)
    ctx.steps += 1
    return sum(losses[1:], losses[0])


def _micro_batches(batch: Batch, count: int) -> Iterator[tuple[Batch, float | None]]:
    """Parts of the batch, each with its share of the examples."""
    if count == 1:
        yield batch, None
        return
    axis, size = batch.labels.ndim - 1, batch.labels.shape[-1]
    inputs, labels = (t.tensor_split(min(count, size), axis) for t in (batch.inputs, batch.labels))
    for part in map(Batch, inputs, labels):
        yield part, part.labels.shape[-1] / size


@contextmanager
def _lone_values_allowed(model: nn.Module) -> Iterator[None]:
    """One value per channel has no variance: such a BatchNorm uses its running statistics."""

    def choose_mode(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    layers = [m for m in model.modules() if isinstance(m, _BatchNorm) and m.training]
    hooks = [layer.register_forward_pre_hook(choose_mode) for layer in layers]
    try:
        yield
    finally:
        for layer, hook in zip(layers, hooks, strict=True):
            hook.remove()
            layer.training = True
