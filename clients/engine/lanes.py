"""The engine that trains clients side by side, each in a lane. Its results are bit-identical.

A lane is a copy of the model with its own GPU stream and CUDA graphs. Lanes help because one
client's batch cannot fill a GPU, and its Python takes longer than its arithmetic.
"""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from clients.client import Client
from clients.engine import streams
from clients.engine.generators import SharedGenerators
from clients.engine.lane import Lane, Pending
from clients.engine.plain import ClientFactory, Engine, Order, Trained
from clients.examples import Examples
from clients.faults import describe_error
from clients.protocol import Tensors, Update
from clients.state import StateStore
from clients.steps.options import SpeedOptions
from clients.vector import Vector, float_sums, to_device

# PyTorch has this many streams for a device, and then hands out the same ones again.
MOST_LANES = 32
# Updates wait on the device until the host looks at them, so they come in groups of this size.
_GROUP_BYTES = 2**31


class LaneEngine(Engine):
    def __init__(
        self, factory: ClientFactory, options: SpeedOptions, on_trial: bool = False
    ) -> None:
        super().__init__(factory, options)
        self._device, self._on_trial = next(factory.model.parameters()).device, on_trial
        self._model_bytes = factory.changing_bytes
        self._count = options.lanes
        self._lanes: list[Lane] = []
        self._generators = SharedGenerators()

    def group_size(self, cohort: int, workers: int) -> int:
        return min(math.ceil(cohort / workers), max(_GROUP_BYTES // self._model_bytes, self._count))

    def train_each(self, orders: Sequence[Order]) -> list[Trained]:
        done: dict[int, Trained] = {}
        faults: dict[int, str] = {}
        while self._count and not (done or faults):
            try:
                done, faults = self._side_by_side(orders)
                break
            except torch.OutOfMemoryError:
                self._count = min(self._count, len(orders)) // 2
            self.close()
            self.setbacks.append(f"memory ran out, so {self._count or 'no'} lanes go on")
        # A client that did not finish in a lane trains again alone, and fails only if it fails
        # there.
        for position, order in enumerate(orders):
            if position not in done:
                done[position] = reply, _ = self.train_alone(*order)
                if position in faults and isinstance(reply, Update) and self._count:
                    self._count = 0
                    self.setbacks.append(f"lanes give way to the plain path: {faults[position]}")
        if not self._count:
            self.close()
        return [done[position] for position in range(len(orders))]

    def predict(self, weights: Tensors, examples: Examples, batch_size: int) -> Tensor:
        if not self._count:
            return super().predict(weights, examples, batch_size)
        weights = to_device(weights, self._device)
        with self._forked(1) as (lane,), lane.stream:
            lane.loader.load(weights, {})
            return lane.stepper.predict(lane.model, examples, batch_size)

    @contextmanager
    def hosting(
        self, client_id: int, store: StateStore, network: int | None = None
    ) -> Iterator[Client]:
        with self._forked(1) as (lane,), lane.stream:
            yield lane.client(client_id, store)

    def close(self) -> None:
        while self._lanes:
            self._lanes.pop().release()

    @contextmanager
    def _forked(self, count: int) -> Iterator[list[Lane]]:
        """Provide `count` lanes. They work only inside the block, the caller's stream only outside.

        So memory that one side frees is never reused while the other side still reads it.
        """
        while len(self._lanes) < count:
            stream = streams.open_stream(self._device, self._on_trial)
            self._lanes.append(Lane(self.factory, self.options, stream, self._generators))
        lanes = self._lanes[:count]
        for lane in lanes:
            lane.stream.fork()
        try:
            yield lanes
        finally:
            for lane in lanes:
                lane.stream.join()

    def _side_by_side(self, orders: Sequence[Order]) -> tuple[dict[int, Trained], dict[int, str]]:
        """Train in lanes. Return the results and the errors, each by position in `orders`."""
        here = {
            key: replace(
                each,
                tensors=to_device(each.tensors, self._device),
                extras=to_device(each.extras, self._device),
            )
            for key, each in {id(instruction): instruction for instruction, _ in orders}.items()
        }
        waiting = deque(enumerate(orders))
        busy: dict[Lane, tuple[int, Generator[None, None, Pending]]] = {}
        pending: dict[int, Pending] = {}
        faults: dict[int, str] = {}
        with self._forked(min(self._count, len(orders))) as lanes:
            # One step of each in turn, so that no stream's queue fills while another is empty.
            while waiting or busy:
                for lane in lanes:
                    if waiting and lane not in busy:
                        position, (instruction, start) = waiting.popleft()
                        busy[lane] = position, lane.play(here[id(instruction)], start)
                    if lane not in busy:
                        continue
                    position, steps = busy[lane]
                    try:
                        with lane.stream:
                            next(steps)
                    except StopIteration as end:
                        pending[position] = end.value
                        del busy[lane]
                    except torch.OutOfMemoryError:
                        raise
                    except Exception as error:
                        faults[position] = describe_error(error)
                        lane.release()  # It may have stopped in the middle of a step.
                        del busy[lane]
        return self._awaited(pending), faults

    def _awaited(self, pending: dict[int, Pending]) -> dict[int, Trained]:
        """Wait for the device, once, to fetch the logs and whether the updates are finite."""
        messages = [each for u, _, _ in pending.values() for each in (u.tensors, u.extras)]
        sums = [float_sums(message) for message in messages]
        scalars = [each for _, _, means in pending.values() for each in means.values()]
        scalars += [total for totals in sums for total in totals]
        # The states are on their way to the host too, so there must be something to wait for.
        anchor = torch.zeros((), dtype=torch.float64, device=self._device)
        there = [each for each in scalars if each.device == anchor.device]
        fetched = iter(torch.stack([*there, anchor]).tolist())
        values = iter([next(fetched) if s.device == anchor.device else s.item() for s in scalars])
        for update, _, means in pending.values():
            update.logs.update({name: next(values) for name in means})
        for message, totals in zip(messages, sums, strict=True):
            if math.isfinite(sum(next(values) for _ in totals)) and isinstance(message, Vector):
                message.note_finite()
        return {position: (update, state) for position, (update, state, _) in pending.items()}
