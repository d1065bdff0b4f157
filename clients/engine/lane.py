"""One lane: a copy of the model with its own stream, graphs and random generators."""

from collections.abc import Generator, Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import nn

from clients.client import Client
from clients.context import mean_of
from clients.engine.generators import SharedGenerators
from clients.engine.graphs import Graphs, Unreplayable, packed_form
from clients.engine.lane_steps import Form, LaneStepper, Logs
from clients.engine.plain import ClientFactory, Start, only_takes_steps
from clients.engine.streams import Stream
from clients.protocol import Instruction, Tensors, Update, draw_seed, generator, seed_gpu_generator
from clients.state import StateStore
from clients.steps.local_round import LocalRound
from clients.steps.options import SpeedOptions
from clients.steps.weight_loader import WeightLoader
from clients.vector import Vector, as_vector, changing, copy_into, frozen_in
from clients.weights import Layout, hold_frozen, pack, tensors_of

Pending = tuple[Update, Tensors, Tensors]
"""An update, a state and the means of the logged values, all still being computed."""


class _LaneLoader(WeightLoader):
    """A weight loader that copies a model's tensors in and out by CUDA graphs.

    Messages are contiguous and the model is channels-last, so they must be copied tensor by tensor.
    A graph makes those copies, between the model and a static vector that is itself filled or read
    in one operation.
    """

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        stepper: LaneStepper,
        graphs: Graphs,
        generators: SharedGenerators,
    ) -> None:
        super().__init__(model, layout)
        self._stepper, self._graphs, self._generators = stepper, graphs, generators
        self._live, self._tensors = list(self.entries.values()), tensors_of(model)
        self._addresses = [tensor.data_ptr() for tensor in self._live]
        self._outgoing: dict[bool, Vector] = {}
        self._layers = list(model.modules())
        self._training_modes: list[bool] = []

    def load(self, received: Tensors, local: Tensors) -> Tensors:
        form, static = self._stepper.static.take("received", received)
        self.frozen = frozen_in(received)
        hold_frozen(self.model, self._tensors, self.frozen)
        self._copy(("load", form), self._tensors, static, names_of=static)
        copy_into(self._tensors, local)
        return static

    def seed_globals(self, rng: np.random.Generator) -> None:
        """Seed all the generators at once, for a client whose hooks may draw before any step."""
        self.seed_for_steps(rng)
        self._graphs.before_python()

    def seed_for_steps(self, rng: np.random.Generator) -> None:
        """The host's generators are seeded only if a step turns out to run as Python."""
        seed_gpu_generator(seed := draw_seed(rng), self.device)
        self._generators.seed(self._graphs.stream, seed)

    def read_shared(self) -> Tensors:
        if [tensor.data_ptr() for tensor in self._live] != self._addresses:
            raise Unreplayable("a parameter was given new memory, where a graph would use the old")
        return self.read_unchecked()

    def read_unchecked(self) -> Tensors:
        """Like `read_shared`, but without its check. Use it if no hook has run since the last."""
        if (apart := bool(self.frozen)) not in self._outgoing:
            self._outgoing[apart] = pack(self._tensors, self.layout, self.frozen)
        outgoing = self._outgoing[apart]
        self._copy(("read", apart), outgoing, self._tensors, names_of=outgoing)
        parts = [(packing, flat.clone()) for packing, flat in outgoing.parts]
        return Vector.over(outgoing, parts, self.frozen)

    def enter_training_mode(self) -> None:
        if [layer.training for layer in self._layers] != self._training_modes:
            super().enter_training_mode()
            self._training_modes = [layer.training for layer in self._layers]

    def _copy(self, key: Hashable, target: Tensors, source: Tensors, names_of: Tensors) -> None:
        def copy() -> None:
            # Tensors of one dtype and layout go in a single launch, unless another is among them.
            alike: dict[Hashable, Tensors] = {}
            for name in changing(names_of):
                kind = source[name].dtype, source[name].stride() == target[name].stride()
                alike.setdefault(kind, {})[name] = source[name]
            for group in alike.values():
                copy_into(target, group)

        self._graphs.run(key, copy)


@dataclass(frozen=True)
class _Routine:
    """The set-up that a client without hooks around its steps leaves for a lane's next client."""

    key: Hashable
    seed: int
    form: Form


class Lane:
    def __init__(
        self,
        factory: ClientFactory,
        options: SpeedOptions,
        stream: Stream,
        generators: SharedGenerators,
    ) -> None:
        self._factory, self.model, self.stream = factory, factory.new_model(), stream
        self._generators, self._claim_generators = generators, partial(generators.claim, stream)
        self._graphs = Graphs(stream, self.model, options.cuda_graphs, self._claim_generators)
        self.stepper = LaneStepper(options, factory.own_hooks, self.model, self._graphs)
        self.loader = _LaneLoader(
            self.model, factory.layout, self.stepper, self._graphs, generators
        )
        self._routine: _Routine | None = None

    def client(self, client_id: int, store: StateStore | None = None) -> Client:
        self._routine = None
        self._claim_generators()
        self.stepper.make_room()
        client = self._factory.client(client_id, self.model, store)
        client.stepper = self.stepper
        return client

    def release(self) -> None:
        """Drop the graphs, and all that was set up for them."""
        self._routine = None
        self.stepper.release()

    def play(self, instruction: Instruction, start: Start) -> Generator[None, None, Pending]:
        """A client's whole round. It pauses after each step, and never waits for the device."""
        (client_id, state), routine = start, self._routine
        if routine and not state and routine.key == _routine_key(instruction):
            shares = self._factory.shares([client_id])
            if shares is not None:
                return self._by_routine(routine, instruction, client_id, shares.rows[0])
        return self._with_hooks(instruction, start)

    def _with_hooks(self, instruction: Instruction, start: Start) -> Generator[None, None, Pending]:
        client = self.client(start[0])
        local_round = LocalRound(client, instruction, start[1], self.loader)
        client.before_training(local_round.ctx)
        if type(client).train is Client.train:
            yield from self.stepper.steps(client, local_round.ctx)
        else:
            client.train(local_round.ctx)
        self._claim_generators()
        update, state = local_round.finish_without_waiting()
        self._generators.give_up(self.stream)
        form, logs = self.stepper.last_form, local_round.ctx.log_means()
        if (
            self._graphs.enabled
            and only_takes_steps(client, local_round.ctx.terms)
            and self._factory.shares([client.client_id]) is not None
            and form is not None
            and form.batcher is not None
            and (key := _routine_key(instruction)) is not None
        ):
            self._routine = _Routine(key, client.seed, form)
        on_host = Vector.of(state).map(lambda flat: flat.to("cpu", non_blocking=True))
        return update, on_host, logs

    def _by_routine(
        self, routine: _Routine, instruction: Instruction, client_id: int, rows: NDArray[np.int64]
    ) -> Generator[None, None, Pending]:
        """Run a round without making a client or a context, which is most of the host's work."""
        form, loader, server_round = routine.form, self.loader, instruction.round
        loader.load(instruction.tensors, {})
        loader.enter_training_mode()
        loader.seed_for_steps(generator(routine.seed, "globals", server_round, client_id))
        draws = (generator(routine.seed, "batches", server_round, client_id, n) for n in (0, 1))
        batches = form.own_cuts(rows, *draws)
        logs: Logs = {}
        yield from self.stepper.replay(
            form, form.objective.settings.rate(server_round), batches, logs
        )
        update = Update(client_id, loader.read_unchecked(), len(rows))
        self._generators.give_up(self.stream)
        return update, {}, {name: mean_of(values) for name, values in logs.items()}


def _routine_key(instruction: Instruction) -> Hashable:
    """Instructions with one key differ only in their round and in the values of their weights."""
    weights = as_vector(instruction.tensors)
    if weights is None or instruction.extras:
        return None
    return tuple(instruction.config.items()), packed_form(weights)
