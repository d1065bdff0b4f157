"""Training several clients in one pass, with the same hooks and step as a single client.

Each client keeps its own batches, augmentation, optimiser state and loss. Clients with hooks around
their steps are loaded and read out one by one. All other clients are loaded and read out together,
as one matrix.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from clients.client import Client
from clients.context import Context, logs_of
from clients.engine.plain import ClientFactory, Engine, Start, Trained, only_takes_steps
from clients.engine.stack_batches import Shares, Step, gathered_steps, joined_steps, like_sized
from clients.engine.stacked_layers import StackedModel
from clients.faults import describe_error, is_machine_fault
from clients.protocol import Instruction, Tensors, Update
from clients.steps.local_round import LocalRound, uses_model_plainly
from clients.steps.options import SpeedOptions
from clients.steps.weight_loader import WeightLoader
from clients.terms import terms_in
from clients.update_stack import StackReply, UpdateStack, single_updates
from clients.vector import Frozen, Vector, frozen_in, to_device
from clients.weights import write_tensors

T = TypeVar("T")
Logged = dict[str, list[float]]
"""All values that one client's steps have logged, by name."""


class StackEngine(Engine):
    def __init__(self, factory: ClientFactory, options: SpeedOptions) -> None:
        super().__init__(factory, options)
        self._stack: Stack | None = None

    def group_size(self, cohort: int, workers: int) -> int:
        """Ignore the number of workers, because which clients share a stack affects rounding."""
        return self.options.batch_clients

    def train(self, instruction: Instruction, starts: Sequence[Start]) -> list[Trained]:
        if len(starts) > 1 and (found := self._attempt(self._together, instruction, starts)):
            return found
        return super().train(instruction, starts)

    def trains_as_matrix(self, instruction: Instruction) -> bool:
        """Whether `train_as_matrix` can follow that instruction."""
        return only_takes_steps(self.client(0), terms_in(instruction.config))

    def train_as_matrix(
        self, instruction: Instruction, client_ids: Sequence[int]
    ) -> list[StackReply]:
        """One stack; or each client's own reply, if the clients have to train singly."""
        if len(client_ids) > 1 and (stack := self._attempt(self._matrix, instruction, client_ids)):
            return [stack]
        return [self.train_alone(instruction, (client_id, {}))[0] for client_id in client_ids]

    def _attempt(self, train: Callable[..., T], *arguments: object) -> T | None:
        try:
            size, kernel = self.options.batch_clients, self.options.conv_kernel
            self._stack = self._stack or Stack(self.factory.model, size, kernel)
            return train(self._stack, *arguments)
        except Exception as error:
            if is_machine_fault(error):
                raise
            self.setbacks.append(f"a stack's clients train singly: {describe_error(error)}")
            return None

    def _together(
        self, stack: "Stack", instruction: Instruction, starts: Sequence[Start]
    ) -> list[Trained]:
        client_ids, states = [client_id for client_id, _ in starts], [state for _, state in starts]
        one_pool = self.factory.shares(client_ids) is not None
        if any(states) or not (one_pool and self.trains_as_matrix(instruction)):
            return [*stack.run_round(list(map(self.client, client_ids)), instruction, states)]
        frozen = frozen_in(to_device(instruction.tensors, stack.device))
        rows = single_updates(
            self._matrix(stack, instruction, client_ids), self.factory.layout, frozen
        )
        updates = {update.client_id: update for update in rows}
        return [(updates[client_id], {}) for client_id in client_ids]

    def _matrix(
        self, stack: "Stack", instruction: Instruction, client_ids: Sequence[int]
    ) -> UpdateStack:
        shares = self.factory.shares(client_ids)
        assert shares is not None
        return stack.run_round_as_matrix(self.client, client_ids, shares, instruction)


class Stack:
    """Trains up to `capacity` clients together. Raises `Unstackable` if `model` is unsuitable."""

    def __init__(self, model: nn.Module, capacity: int, conv_kernel: bool = False) -> None:
        self._model, self.device = model, next(model.parameters()).device
        self._stacked = StackedModel(model, conv_kernel)
        self._storage = self._stacked.allocate(model.state_dict(), capacity)
        self._trainable = [name for name, p in model.named_parameters() if p.requires_grad]
        self._frozen: list[Frozen | None] = [None] * capacity
        """The frozen tensors that each slot holds already."""

    def run_round(
        self, clients: Sequence[Client], instruction: Instruction, states: Sequence[Tensors]
    ) -> list[tuple[Update, Tensors]]:
        """What each client's own `run_round` returns, up to rounding."""
        order = sorted(range(len(clients)), key=lambda k: -len(clients[k].data))
        loader, local_rounds = WeightLoader(self._model, clients[0].layout), []
        frozen = frozen_in(instruction.tensors) if uses_model_plainly(clients[0]) else None
        for slot, k in enumerate(order):
            local_rounds.append(
                local_round := LocalRound(clients[k], instruction, states[k], loader)
            )
            clients[k].before_training(local_round.ctx)
            self._load(slice(slot, slot + 1), frozen)
        objective, contexts = clients[order[0]], [local_round.ctx for local_round in local_rounds]
        for run in like_sized([len(ctx.data) for ctx in contexts], objective.settings.batch_size):
            self._train_contexts(objective, contexts[run], run.start)
        results, moving = {}, [name for name in self._storage if name not in (frozen or ())]
        for slot, (k, local_round) in enumerate(zip(order, local_rounds, strict=True)):
            write_tensors(
                self._model, {name: self._storage[name][slot] for name in moving}, loader.entries
            )
            results[k] = local_round.finish()
        return [results[k] for k in range(len(clients))]

    def run_round_as_matrix(
        self,
        make_client: Callable[[int], Client],
        client_ids: Sequence[int],
        shares: Shares,
        instruction: Instruction,
    ) -> UpdateStack:
        """Like `run_round`, for clients that only take steps. One `Client` object serves all."""
        examples = np.array([len(rows) for rows in shares.rows])
        order = np.argsort(-examples, kind="stable").tolist()
        ids, rows = [client_ids[k] for k in order], [shares.rows[k] for k in order]
        sizes = examples[order].tolist()
        # As in `run_round`, the last client seeds the dropout masks of the whole stack.
        client = make_client(ids[-1])
        local_round = LocalRound(client, instruction, {})
        frozen, settings = local_round.loader.frozen, client.settings
        self._load(slice(0, len(ids)), frozen if uses_model_plainly(client) else None)
        logs = []
        for run in like_sized(sizes, settings.batch_size):
            own = Shares(shares.pool, rows[run])
            steps = gathered_steps(own, ids[run], settings, client.seed, instruction.round)
            for _, loss, logged in self._train(client, local_round.ctx, steps, run.start):
                logs.append({"train_loss": loss})
                for name, values in logged.items():
                    logs[-1][name] = fmean(values)
        sent = [name for name in client.layout.shared if name not in (frozen or ())]
        tensors = Vector.copy_of({name: self._storage[name][: len(ids)] for name in sent})
        return UpdateStack(ids, tensors, sizes, logs)

    def _load(self, slots: slice, frozen: Frozen | None) -> None:
        """Copy the model into those slots."""
        held = self._frozen[slots]
        skipped = (frozen or ()) if all(each is frozen for each in held) else ()
        for name, tensor in self._model.state_dict().items():
            if name not in skipped:
                self._storage[name][slots].copy_(tensor)
        self._frozen[slots] = [frozen] * len(held)

    def _train_contexts(self, objective: Client, contexts: list[Context], first_slot: int) -> None:
        first, settings = contexts[0], objective.settings
        if (shares := Shares.of([ctx.data for ctx in contexts])) is None:
            steps = joined_steps([c.data.shuffled(settings, c.stream("batches")) for c in contexts])
        else:
            ids = [ctx.client_id for ctx in contexts]
            steps = gathered_steps(shares, ids, settings, first.seed, first.round)
        constants = {n: _padded([c.constants[n] for c in contexts]) for n in first.constants}
        outcomes = self._train(objective, replace(first, constants=constants), steps, first_slot)
        for ctx, (count, loss, logged) in zip(contexts, outcomes, strict=True):
            ctx.steps = count
            ctx.log("train_loss", loss)
            for name, values in logged.items():
                for value in values:
                    ctx.log(name, value)

    def _train(
        self, objective: Client, common: Context, steps: Iterator[Step], first_slot: int
    ) -> Iterator[tuple[int, float, Logged]]:
        """For each client: its number of steps, its mean loss, and what its steps have logged."""
        stepper, together = objective.stepper, common
        optimiser = stepper.optimiser(objective.settings, common, common.lr)
        losses: list[Tensor] = []
        sizes: list[np.ndarray] = []
        logs: list[dict[str, list[Tensor]]] = []
        for batch, own_sizes in steps:
            if not sizes or len(own_sizes) < len(sizes[-1]):
                together = self._narrowed(common, first_slot, len(own_sizes))
            together = together.with_own_logs(steps=len(sizes))
            self._stacked.mask_padding(batch.mask)
            loss = stepper.step(objective, optimiser, together, batch)
            sizes.append(own_sizes)
            losses.append(functional.pad(loss, (0, len(sizes[0]) - len(loss))))
            logs.append(logs_of(together))
        return _by_client(torch.stack(losses).double().cpu().numpy(), sizes, logs)

    def _narrowed(self, common: Context, first_slot: int, count: int) -> Context:
        """The context of `count` clients together."""
        tensors = {
            name: tensor[first_slot:][:count].detach().requires_grad_(name in self._trainable)
            for name, tensor in self._storage.items()
        }
        self._stacked.bind(tensors)
        return replace(
            common,
            model=self._stacked,
            parameters={name: tensors[name] for name in self._trainable},
            constants={name: tensor[:count] for name, tensor in common.constants.items()},
            buffers={name: tensors[name] for name in common.buffers},
            state={},
        )


def _by_client(
    losses: np.ndarray, sizes: list[np.ndarray], logs: list[dict[str, list[Tensor]]]
) -> Iterator[tuple[int, float, Logged]]:
    """Regroups what was noted step by step. `losses` is steps × clients."""
    clients = losses.shape[1]
    steps, examples, summed = np.zeros(clients, int), np.zeros(clients, int), np.zeros(clients)
    logged: list[Logged] = [defaultdict(list) for _ in range(clients)]
    for step_losses, step_sizes, step_logs in zip(losses, sizes, logs, strict=True):
        active = len(step_sizes)
        steps[:active] += 1
        examples[:active] += step_sizes
        summed[:active] += step_losses[:active] * step_sizes
        for name, values in step_logs.items():
            for value in values:
                # A single number holds for every client, and a client's row counts by its mean.
                rows = value.double().reshape(len(value) if value.ndim else 1, -1).mean(1)
                for own, number in zip(logged, rows.expand(active).tolist(), strict=False):
                    own[name].append(number)
    return zip(steps.tolist(), (summed / examples).tolist(), logged, strict=True)


def _padded(tensors: list[Tensor]) -> Tensor:
    """Stack the tensors. Vectors of unequal length, such as class counts, are padded with zeros."""
    if tensors[0].ndim == 1:
        return nn.utils.rnn.pad_sequence(tensors, batch_first=True)
    return torch.stack(tensors)
