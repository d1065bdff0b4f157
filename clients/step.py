"""One local step, for one client or for a stack of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from clients.context import Context
from clients.examples import Batch
from clients.kernels.routing import routed
from clients.optimiser import LocalOptimiser, clip_gradients
from clients.settings import LocalTraining


class Objective(Protocol):
    settings: LocalTraining

    def loss(self, ctx: Context, batch: Batch) -> Tensor: ...

    def adjust_gradients(self, ctx: Context) -> None: ...


Step = Callable[[Context, Batch], Tensor]


class Stepper:
    """Takes the steps. One serves all the clients of a model, so what it compiles is reused."""

    def __init__(self, *, bf16: bool = False, compiled: bool = False, kernel: bool = False) -> None:
        self._bf16, self._kernel = bf16, kernel
        self._loss = torch.compile(_loss_of, dynamic=True) if compiled else _loss_of

    def start(self, objective: Objective, ctx: Context) -> Step:
        """The step of one round, with a fresh optimiser. It returns the batch's loss."""
        return partial(self.step, objective, LocalOptimiser(objective.settings, ctx.lr))

    def step(
        self, objective: Objective, optimiser: LocalOptimiser, ctx: Context, batch: Batch
    ) -> Tensor:
        """Gradient, proximal term, clipping, the method's correction, update."""
        settings = objective.settings
        losses = []
        for part, share in _micro_batches(batch, settings.micro_batches):
            with self._forward_mode(ctx.model, part):
                loss = self._loss(objective, ctx, part)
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

    @contextmanager
    def _forward_mode(self, model: nn.Module, batch: Batch) -> Iterator[None]:
        if mask_padding := getattr(model, "mask_padding", None):
            mask_padding(batch.mask)
        device = batch.labels.device.type
        with (
            _lone_values_allowed(model) if batch.labels.numel() == 1 else nullcontext(),
            torch.autocast(device, torch.bfloat16, cache_enabled=False)
            if self._bf16
            else nullcontext(),
            routed(model) if self._kernel else nullcontext(),
        ):
            yield


def _loss_of(objective: Objective, ctx: Context, batch: Batch) -> Tensor:
    return objective.loss(ctx, batch)


def _micro_batches(batch: Batch, count: int) -> Iterator[tuple[Batch, float | None]]:
    """Parts of the batch, each with its share of the examples."""
    if count == 1:
        yield batch, None
        return
    size = len(batch.labels)
    inputs, labels = (
        whole.tensor_split(min(count, size)) for whole in (batch.inputs, batch.labels)
    )
    for part in map(Batch, inputs, labels):
        yield part, len(part.labels) / size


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
