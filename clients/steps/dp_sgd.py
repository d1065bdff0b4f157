"""DP-SGD (Abadi et al. 2016) in place of a client's ordinary steps.

    each of its n examples joins a step's batch with the probability q = min(batch_size / n, 1)
    g = (Σ g_i · min(1, clip / ‖g_i‖) + N(0, (noise_multiplier · clip)²)) / (q·n)

g_i is the gradient of example i. The proximal term, the method's correction and the optimiser then
treat g as they would any gradient.

One example must not affect another's gradient, and so must not affect its dropout mask. A model
that draws random numbers therefore takes its examples one by one, each with a seed that is derived
from its own content.
"""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from clients.batch import Batch, for_each
from clients.context import Context
from clients.faults import is_out_of_memory
from clients.promises import declares
from clients.protocol import seed_globals
from clients.settings import LocalTraining
from clients.steps.step import Objective, Stepper, log_mean_loss
from clients.transforms.budget import Budget, Exposure
from clients.transforms.noise import NoiseSource
from clients.vector import Tensors, bytes_of, changing, copy_into, real

MULTIPLIER = "noise_multiplier_for_epsilon"
# The examples' gradients are held this many values at a time.
_MOST_VALUES = 2**26

Gradients = tuple[Tensors, Tensor]
"""Some examples' gradients and losses, along a leading axis."""


@dataclass(frozen=True)
class DpSgd:
    budget: Budget
    clip: float
    most_rounds: int
    """The largest number of rounds that any one client takes part in."""


class PrivateStepper(Stepper):
    def __init__(self, privacy: DpSgd, noise_source: NoiseSource) -> None:
        super().__init__()
        self._privacy, self.noise_source = privacy, noise_source
        self._vectorises: bool | None = None

    def steps(self, objective: Objective, ctx: Context) -> Iterator[None]:
        settings, data, clip = objective.settings, ctx.data, self._privacy.clip
        rate, steps = Exposure.of_example(len(data), settings)
        sent = float(ctx.config.get(MULTIPLIER, 0))
        deviation = clip * self.multiplier(len(data), settings, sent)
        start = [*changing(ctx.received).values(), *ctx.extras.values(), *ctx.state.values()]
        rng = self.noise_source.generator("dp-sgd", ctx.round, ctx.client_id, hides=start)
        rows = np.arange(len(data)) if data.indices is None else data.indices
        buffers = {name: buffer.clone() for name, buffer in ctx.model.named_buffers()}
        optimiser, losses = self.optimiser(settings, ctx, ctx.lr), []
        optimiser.start()
        for _ in range(steps):
            sums = {name: torch.zeros_like(p) for name, p in ctx.parameters.items()}
            drawn = rows[rng.random(len(rows)) < rate]
            for gradients, loss in self._by_example(objective, ctx, drawn, rng):
                _add_clipped(sums, gradients, clip)
                losses.append(loss.detach())
            for name, summed in sums.items():
                real(summed).add_(self.noise_source.gaussian(rng, real(summed)), alpha=deviation)
                ctx.parameters[name].grad = summed.div_(rate * len(data))
            self.update(objective, optimiser, ctx)
            ctx.steps += 1
            yield
        # Restore the buffers, because whatever a layer has written to them has no noise.
        copy_into(dict(ctx.model.named_buffers()), buffers)
        if each := torch.cat(losses).tolist() if losses else []:
            log_mean_loss(ctx, each, [1] * len(each))

    def multiplier(self, examples: int, settings: LocalTraining, sent: float) -> float:
        """Choose the noise multiplier. For a target ε, the server has `sent` one that fits all.

        A deployed site never uses less than its own examples need, whatever the server sends.
        """
        if sent and self.noise_source.secret is None:
            return sent
        own = Exposure.of_example(examples, settings, self._privacy.most_rounds)
        return max(self._privacy.budget.multiplier([own]), sent)

    def _by_example(
        self, objective: Objective, ctx: Context, rows: NDArray[np.int64], rng: np.random.Generator
    ) -> Iterator[Gradients]:
        if self._vectorises is None:
            self._vectorises = _can_vectorise(objective, ctx)
        if not self._vectorises:
            key = rng.spawn(1)[0].bytes(32)  # Unaffected by how many draws `rng` has made.
            for row in rows:
                yield _of_one(objective, ctx, _seeded_example(ctx, int(row), key))
            return
        values = sum(parameter.numel() for parameter in ctx.parameters.values())
        part = -(-len(rows) // objective.settings.micro_batches)
        size = max(min(part, _MOST_VALUES // values), 1)
        for start in range(0, len(rows), size):
            yield _of_many(objective, ctx, ctx.data.batch_of_rows(rows[start : start + size], rng))


def _seeded_example(ctx: Context, row: int, step_key: bytes) -> Batch:
    """Make a batch of one example, and seed all draws for it from its content and the key."""
    rows, digest = np.array([row]), hashlib.blake2b(key=step_key)
    plain = ctx.data.batch_of_rows(rows, None)
    inputs = plain.inputs.values() if isinstance(plain.inputs, Mapping) else [plain.inputs]
    for tensor in (*inputs, plain.labels):
        digest.update(bytes_of(tensor))
    rng = np.random.default_rng(int.from_bytes(digest.digest()))
    seed_globals(rng, ctx.data.labels.device)
    return plain if ctx.data.augment is None else ctx.data.batch_of_rows(rows, rng)


class _Loss(nn.Module):
    """Wraps the model, so that `functional_call` swaps its parameters while any function runs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Tensor]) -> Tensor:
        return compute()


def _of_many(objective: Objective, ctx: Context, batch: Batch) -> Gradients:
    wrapper = _Loss(ctx.model)
    names = {id(parameter): name for name, parameter in ctx.parameters.items()}
    # List each place that holds a parameter, once. torch's own search for tied weights visits a
    # layer with two names twice, and then leaves the temporary tensor in place of the parameter.
    places = {
        path: names[id(parameter)]
        for prefix, layer in wrapper.named_modules()
        for path, parameter in layer.named_parameters(prefix, False, remove_duplicate=False)
        if id(parameter) in names
    }

    def loss(parameters: Tensors, inputs: Any, label: Tensor) -> Tensor:
        alone = Batch(for_each(inputs, Tensor.unsqueeze, 0), label.unsqueeze(0))
        own = ctx.with_own_logs(parameters=parameters)
        swapped = {path: parameters[name] for path, name in places.items()}
        found: Tensor = torch.func.functional_call(
            wrapper, swapped, (lambda: objective.loss(own, alone),), tie_weights=False
        )
        return found

    each = torch.func.vmap(torch.func.grad_and_value(loss), (None, 0, 0), randomness="error")
    parameters = {name: parameter.detach() for name, parameter in ctx.parameters.items()}
    found: Gradients = each(parameters, batch.inputs, batch.labels)
    return found


def _of_one(objective: Objective, ctx: Context, batch: Batch) -> Gradients:
    loss = objective.loss(ctx.with_own_logs(), batch)
    found = torch.autograd.grad(loss, list(ctx.parameters.values()), materialize_grads=True)
    return {n: g.to_dense()[None] for n, g in zip(ctx.parameters, found, strict=True)}, loss[None]


def _can_vectorise(objective: Objective, ctx: Context) -> bool:
    """Whether `vmap` can compute many examples' gradients at once.

    It cannot with dropout or recurrent layers, or with an augmentation that might mix examples.
    """
    data, device = ctx.data, ctx.data.labels.device
    may_mix = data.augment is not None and not declares(type(data.augment), "per_example")
    # Texts differ in length, and with that in what a model does with them.
    if may_mix or data.lengths is not None:
        return False
    with torch.random.fork_rng([device] * (device.type == "cuda")), warnings.catch_warnings():
        warnings.filterwarnings("error", "There is a performance drop")
        try:
            _of_many(objective, ctx, data.batch_of_rows(np.zeros(2, np.int64), None))
        except Exception as error:  # If the model is at fault, `_of_one` reports it.
            if is_out_of_memory(error):
                raise
            return False
    return True


@torch.no_grad()
def _add_clipped(sums: Tensors, gradients: Tensors, clip: float) -> None:
    """Add each example's clipped gradient to `sums`.

    A gradient that is not finite adds nothing, because an error would reveal the example.
    """
    rows = {name: real(each).reshape(len(each), -1).float() for name, each in gradients.items()}
    norms = torch.stack([each.norm(dim=1) for each in rows.values()]).norm(dim=0)
    factors = (clip / norms).clamp(max=1).nan_to_num(0)
    for name, each in rows.items():
        summed = real(sums[name])
        summed.add_((factors @ each.nan_to_num(0, 0, 0)).view(summed.shape))
