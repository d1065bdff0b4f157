"""One local step, for one client or for a stack of them; and the forward pass that scores."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from clients.batch import Batch, rows_of
from clients.context import Backward, Context
from clients.examples import Examples, predict_by_batch
from clients.outputs import logits_of
from clients.settings import LocalTraining
from clients.steps.kernels.bf16_copies import Bf16Copies
from clients.steps.kernels.fusion import fused_norms
from clients.steps.kernels.routing import routes
from clients.steps.optimiser import LocalOptimiser, Rate, clip_gradients
from clients.steps.options import SpeedOptions
from clients.steps.swap import Forwards, as_written, swapped
from clients.terms import Term, gradient_terms

GRADIENT_HOOKS = ("fill_gradients", "adjust_gradients")


class Objective(Protocol):
    settings: LocalTraining
    data: Examples

    def loss(self, ctx: Context, batch: Batch) -> Tensor: ...

    def fill_gradients(self, ctx: Context, batch: Batch, backward: Backward) -> Tensor: ...

    def adjust_gradients(self, ctx: Context) -> None: ...


class Stepper:
    """Takes local steps. All clients of a model share one stepper, so compiled code is reused."""

    def __init__(
        self, options: SpeedOptions | None = None, own_hooks: Collection[str] = ()
    ) -> None:
        self.options = options or SpeedOptions()
        self._own_hooks = own_hooks
        self._loss = torch.compile(_loss_of, dynamic=True) if self.options.compile else _loss_of
        self._kernels: WeakKeyDictionary[nn.Module, Forwards] = WeakKeyDictionary()
        self._copies: WeakKeyDictionary[nn.Module, Bf16Copies] = WeakKeyDictionary()

    def steps(self, objective: Objective, ctx: Context) -> Iterator[None]:
        """All local steps of a round. It pauses after each, so that clients can take turns."""
        optimiser = self.optimiser(objective.settings, ctx, ctx.lr)
        optimiser.start()
        losses, sizes = [], []
        for batch in ctx.data.shuffled(objective.settings, ctx.stream("batches")):
            losses.append(self.step(objective, optimiser, ctx, batch))
            sizes.append(len(batch.labels))
            ctx.steps += 1
            yield
        # Read once, after the last step, so that a GPU never waits for the host.
        log_mean_loss(ctx, torch.stack(losses).tolist(), sizes)

    def optimiser(self, settings: LocalTraining, ctx: Context, lr: Rate) -> LocalOptimiser:
        copies, model = None, ctx.model
        # A hook that fills the gradients may move the weights between its passes.
        moves = "fill_gradients" in self._own_hooks or any(map(_has_own_backward, ctx.terms))
        if (
            self.options.gpu_kernels
            and settings.optimizer == "sgd"
            and not (moves or ctx.trains_a_part)
        ):
            if model not in self._copies:
                self._copies[model] = Bf16Copies(model)
            copies = self._copies[model]
        return LocalOptimiser(settings, lr, self.options.fused_adam, copies)

    def step(
        self, objective: Objective, optimiser: LocalOptimiser, ctx: Context, batch: Batch
    ) -> Tensor:
        """Compute a batch's gradient, call `update`, and return the loss."""
        backward = self.backward(objective, ctx, optimiser.copies)
        for term in filter(_has_own_backward, ctx.terms):
            backward = partial(term.backward, ctx, backward=backward)
        loss = objective.fill_gradients(ctx, batch, backward)
        self.update(objective, optimiser, ctx)
        return loss.detach()

    def backward(
        self, objective: Objective, ctx: Context, copies: Bf16Copies | None = None
    ) -> Backward:
        settings = objective.settings
        reworked = gradient_terms(ctx) or settings.clip_norm or settings.micro_batches > 1
        forwards = self._kernels_of(ctx.model) | (copies.forwards if copies else {})
        leading = getattr(ctx.model, "axes_of_clients", 0)

        def backward(batch: Batch) -> Tensor:
            losses = []
            for part, share in _micro_batches(batch, settings.micro_batches, objective):
                alone = part.labels.shape[: leading + 1].numel() == 1
                lone = _lone_values_allowed(ctx.model) if alone else {}
                with swapped(forwards | lone), self._autocast(part):
                    loss = self._loss(objective, ctx, part)
                if share is not None:
                    loss = loss * share
                (loss.sum() if loss.ndim else loss).backward()
                losses.append(loss.detach())
                if copies and (reworked or "adjust_gradients" in self._own_hooks):
                    copies.hand_over_gradients()
            return sum(losses[1:], losses[0])

        return backward

    def update(self, objective: Objective, optimiser: LocalOptimiser, ctx: Context) -> None:
        """Add the terms' gradients, clip, call `adjust_gradients`, and step the optimiser."""
        with torch.no_grad():
            _make_dense(ctx)
            for term in gradient_terms(ctx):
                term.add_gradient(ctx)
            if (length := objective.settings.clip_norm) is not None:
                gradients = [gradient for _, _, gradient in ctx.gradients()]
                clip_gradients(gradients, length, getattr(ctx.model, "axes_of_clients", 0))
            objective.adjust_gradients(ctx)
        optimiser.step(ctx.parameters | {f"/{name}": v for name, v in ctx.variables.items()})

    @torch.no_grad()
    def predict(self, model: nn.Module, examples: Examples, batch_size: int) -> Tensor:
        """Return the model's condensed outputs. The batch size can change their last bits."""
        model.eval()
        return predict_by_batch(examples, batch_size, partial(self.logits, model))

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """Run the model for scoring. The speed options apply here only if `gpu_kernels` is on."""
        if not self.options.gpu_kernels:
            return logits_of(model, batch.inputs)
        with swapped(self._kernels_of(model)), self._autocast(batch):
            return logits_of(model, batch.inputs).float()

    def _kernels_of(self, model: nn.Module) -> Forwards:
        find: Callable[[nn.Module], Forwards] = fused_norms if self.options.gpu_kernels else routes
        if model not in self._kernels and (self.options.gpu_kernels or self.options.conv_kernel):
            self._kernels[model] = find(model)
        return self._kernels.get(model, {})

    def _autocast(self, batch: Batch) -> AbstractContextManager[Any]:
        if self.options.precision != "bf16":
            return nullcontext()
        return torch.autocast(batch.labels.device.type, torch.bfloat16, cache_enabled=False)


def log_mean_loss(ctx: Context, losses: list[float], sizes: list[int]) -> None:
    summed = sum(loss * size for loss, size in zip(losses, sizes, strict=True))
    ctx.log("train_loss", summed / sum(sizes))


def _has_own_backward(term: Term) -> bool:
    return type(term).backward is not Term.backward


def _make_dense(ctx: Context) -> None:
    """An embedding may give a sparse gradient, to which nothing dense can be added."""
    for parameter in ctx.parameters.values():
        if (gradient := parameter.grad) is not None and gradient.is_sparse:
            parameter.grad = gradient.to_dense()


def _loss_of(objective: Objective, ctx: Context, batch: Batch) -> Tensor:
    return objective.loss(ctx, batch)


def _micro_batches(batch: Batch, count: int, objective: Objective) -> Iterator[tuple[Batch, Any]]:
    """Parts of the batch, each with its share of the loss."""
    if count == 1:
        yield batch, None
        return
    start = 0
    for labels in batch.labels.tensor_split(min(count, len(batch.labels))):
        part = Batch(rows_of(batch.inputs, slice(start, start := start + len(labels))), labels)
        yield part, objective.data.task.batch_share(part, batch)


def _lone_values_allowed(model: nn.Module) -> Forwards:
    """Make batch norm use its running statistics if a channel has one value, and no variance."""

    def forward(layer: nn.Module, inputs: Tensor) -> Tensor:
        layer.training = inputs.numel() > inputs.shape[1]
        try:
            return as_written(layer, inputs)
        finally:
            layer.training = True

    return {m: forward for m in model.modules() if isinstance(m, _BatchNorm) and m.training}
