"""Training several clients in one pass, through the hooks and the step of a single one.

Each keeps its own batches, augmentation, optimiser state and loss. A short batch is padded and
masked. The clients are ordered by length, so that one that is done simply drops off the end.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import torch
from torch import Tensor, nn
from torch.nn import functional

from clients import protocol
from clients.client import Client, log_mean_loss
from clients.context import Context
from clients.examples import Batch
from clients.protocol import Instruction, Tensors, Update
from clients.stacked_layers import StackedModel


def opts_in(kind: type[Client]) -> bool:
    """Not inherited: a subclass may have changed a hook in a way that stacking would break."""
    return bool(vars(kind).get("stackable"))


class Stack:
    """For up to `capacity` clients that share `model`. Raises `Unstackable` if that cannot be."""

    def __init__(self, model: nn.Module, capacity: int) -> None:
        self._model = model
        self._stacked = StackedModel(model)
        self._storage = self._stacked.allocate(model.state_dict(), capacity)
        self._trainable = [name for name, p in model.named_parameters() if p.requires_grad]
        self._views: dict[int, Tensors] = {}

    def run_round(
        self, clients: Sequence[Client], instruction: Instruction, states: Sequence[Tensors]
    ) -> list[tuple[Update, Tensors]]:
        """What each client's own `run_round` returns, up to rounding."""
        order = sorted(range(len(clients)), key=lambda k: -len(clients[k].data))
        contexts = []
        for slot, k in enumerate(order):
            contexts.append(ctx := clients[k]._begin(instruction, states[k]))
            clients[k].before_training(ctx)
            for name, tensor in self._model.state_dict().items():
                self._storage[name][slot].copy_(tensor)
        self._train(clients[order[0]], contexts)
        results = {}
        for slot, (k, ctx) in enumerate(zip(order, contexts, strict=True)):
            protocol.write_tensors(self._model, {n: t[slot] for n, t in self._storage.items()})
            results[k] = clients[k]._finish(ctx)
        return [results[k] for k in range(len(clients))]

    def _train(self, objective: Client, contexts: list[Context]) -> None:
        constants = {n: _padded([c.constants[n] for c in contexts]) for n in contexts[0].constants}
        together = self._narrowed(contexts[0], constants, len(contexts), steps=0)
        step = objective._stepper.start(objective, together)
        stages = [together]
        losses: list[Tensor] = []
        sizes: list[list[int]] = []
        streams = [c.data.shuffled(objective.settings, c.stream("batches")) for c in contexts]
        for drawn in zip_longest(*streams):
            batches = [batch for batch in drawn if batch is not None]
            if len(batches) < len(sizes[-1] if sizes else contexts):
                together = self._narrowed(contexts[0], constants, len(batches), together.steps)
                stages.append(together)
            losses.append(
                functional.pad(step(together, _stacked(batches)), (0, len(drawn) - len(batches)))
            )
            sizes.append([len(batch.labels) for batch in batches])
        for slot, (ctx, own) in enumerate(
            zip(contexts, torch.stack(losses).T.tolist(), strict=True)
        ):
            counts = [row[slot] for row in sizes if slot < len(row)]
            ctx.steps = len(counts)
            log_mean_loss(ctx, own[: ctx.steps], counts)
            for name, values in (pair for stage in stages for pair in stage._logs.items()):
                for value in values:
                    if not value.ndim or slot < len(value):
                        ctx.log(name, value[slot] if value.ndim else value)

    def _narrowed(self, first: Context, constants: Tensors, count: int, steps: int) -> Context:
        """The context of the `count` longest clients together."""
        if count not in self._views:
            self._views[count] = {
                name: tensor[:count].detach().requires_grad_(name in self._trainable)
                for name, tensor in self._storage.items()
            }
        self._stacked.bind(tensors := self._views[count])
        for name in self._trainable:
            tensors[name].grad = None
        return replace(
            first,
            model=self._stacked,
            parameters={name: tensors[name] for name in self._trainable},
            constants={name: tensor[:count] for name, tensor in constants.items()},
            state={},
            steps=steps,
            _logs={},
        )


def _stacked(batches: list[Batch]) -> Batch:
    sizes = [len(batch.labels) for batch in batches]
    mask = None
    if min(sizes) < (size := max(sizes)):
        device = batches[0].labels.device
        places = torch.arange(size, device=device)
        mask = torch.stack([places < own for own in sizes])
        # A client's own examples pad its batch, so the loss is finite under WSM too.
        rows = [places.clamp(max=own - 1) for own in sizes]
        batches = [Batch(b.inputs[r], b.labels[r]) for b, r in zip(batches, rows, strict=True)]
    inputs = [batch.inputs for batch in batches]
    if inputs[0].ndim == 4:
        # Straight into the layout of the stacked model, which then needs no copy.
        stacked = torch.stack([each.permute(0, 2, 3, 1) for each in inputs], dim=3).permute(
            3, 0, 4, 1, 2
        )
    else:
        stacked = torch.stack(inputs)
    return Batch(stacked, torch.stack([batch.labels for batch in batches]), mask)


def _padded(tensors: list[Tensor]) -> Tensor:
    """Vectors may differ in length, as class counts do; they end in zeros."""
    if tensors[0].ndim == 1:
        return nn.utils.rnn.pad_sequence(tensors, batch_first=True)
    return torch.stack(tensors)
