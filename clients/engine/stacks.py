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

from clients.client import Client
from clients.context import Context
from clients.engine.holder import Holder
from clients.engine.options import SpeedOptions
from clients.engine.plain import Cast, Engine, Start, Trained, describe_error, is_machine_fault
from clients.engine.stacked_layers import StackedModel
from clients.engine.step import log_mean_loss
from clients.engine.turn import Turn, is_ours
from clients.examples import Batch
from clients.protocol import Instruction, Tensors, Update
from clients.vector import Frozen, frozen_in
from clients.weights import write_tensors

Logs = dict[str, list[Tensor]]


class StackEngine(Engine):
    def __init__(self, cast: Cast, options: SpeedOptions) -> None:
        super().__init__(cast, options)
        self._stack: Stack | None = None

    def group_size(self, cohort: int, workers: int) -> int:
        """Who shares a stack decides the last bits, so it cannot depend on the workers."""
        return self.options.batch_clients

    def train(self, instruction: Instruction, starts: Sequence[Start]) -> list[Trained]:
        try:
            if len(starts) > 1:
                size, kernel = self.options.batch_clients, self.options.conv_kernel
                self._stack = self._stack or Stack(self.cast.model, size, kernel)
                clients = [self.client(client_id) for client_id, _ in starts]
                return [*self._stack.run_round(clients, instruction, [s for _, s in starts])]
        except Exception as error:
            if is_machine_fault(error):
                raise
            self.setbacks.append(f"a stack's clients train singly: {describe_error(error)}")
        return super().train(instruction, starts)


class Stack:
    """For up to `capacity` clients that share `model`. Raises `Unstackable` if that cannot be."""

    def __init__(self, model: nn.Module, capacity: int, conv_kernel: bool = False) -> None:
        self._model = model
        self._stacked = StackedModel(model, conv_kernel)
        self._storage = self._stacked.allocate(model.state_dict(), capacity)
        self._trainable = [name for name, p in model.named_parameters() if p.requires_grad]
        self._views: dict[int, Tensors] = {}
        self._frozen: dict[int, Frozen | None] = {}

    def run_round(
        self, clients: Sequence[Client], instruction: Instruction, states: Sequence[Tensors]
    ) -> list[tuple[Update, Tensors]]:
        """What each client's own `run_round` returns, up to rounding."""
        order = sorted(range(len(clients)), key=lambda k: -len(clients[k].data))
        holder, turns = Holder(self._model, clients[0].layout), []
        frozen = frozen_in(instruction.tensors) if is_ours(clients[0]) else None
        moving = [name for name in self._storage if name not in (frozen or ())]
        for slot, k in enumerate(order):
            turns.append(turn := Turn(clients[k], instruction, states[k], holder))
            clients[k].before_training(turn.ctx)
            entries, filled = self._model.state_dict(), self._frozen.get(slot) is frozen
            for name in moving if filled else self._storage:
                self._storage[name][slot].copy_(entries[name])
            self._frozen[slot] = frozen
        self._train(clients[order[0]], [turn.ctx for turn in turns])
        results = {}
        for slot, (k, turn) in enumerate(zip(order, turns, strict=True)):
            write_tensors(
                self._model, {name: self._storage[name][slot] for name in moving}, holder.entries
            )
            results[k] = turn.finish()
        return [results[k] for k in range(len(clients))]

    def _train(self, objective: Client, contexts: list[Context]) -> None:
        first, stepper = contexts[0], objective.stepper
        constants = {n: _padded([c.constants[n] for c in contexts]) for n in first.constants}
        logs: Logs = {}
        together = self._narrowed(first, constants, logs, len(contexts))
        optimiser = stepper.optimiser(objective.settings, together, first.lr)
        losses: list[Tensor] = []
        sizes: list[list[int]] = []
        streams = [c.data.shuffled(objective.settings, c.stream("batches")) for c in contexts]
        for drawn in zip_longest(*streams):
            batches = [batch for batch in drawn if batch is not None]
            if len(batches) < len(sizes[-1] if sizes else contexts):
                together = self._narrowed(first, constants, logs, len(batches))
            together.steps, batch = len(sizes), _stacked(batches)
            self._stacked.mask_padding(batch.mask)
            loss = stepper.step(objective, optimiser, together, batch)
            losses.append(functional.pad(loss, (0, len(drawn) - len(batches))))
            sizes.append([len(batch.labels) for batch in batches])
        by_client = torch.stack(losses).T.tolist()
        for slot, ctx in enumerate(contexts):
            counts = [row[slot] for row in sizes if slot < len(row)]
            ctx.steps = len(counts)
            log_mean_loss(ctx, by_client[slot][: ctx.steps], counts)
            for name, values in logs.items():
                for value in values:
                    if not value.ndim or slot < len(value):
                        ctx.log(name, value[slot] if value.ndim else value)

    def _narrowed(self, first: Context, constants: Tensors, logs: Logs, count: int) -> Context:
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
            buffers={name: tensors[name] for name in first.buffers},
            state={},
            _logs=logs,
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
        pixels = torch.stack([each.permute(0, 2, 3, 1) for each in inputs], dim=3)
        stacked = pixels.permute(3, 0, 4, 1, 2)
    else:
        stacked = torch.stack(inputs)
    return Batch(stacked, torch.stack([batch.labels for batch in batches]), mask)


def _padded(tensors: list[Tensor]) -> Tensor:
    """Vectors may differ in length, as class counts do; they end in zeros."""
    if tensors[0].ndim == 1:
        return nn.utils.rnn.pad_sequence(tensors, batch_first=True)
    return torch.stack(tensors)
