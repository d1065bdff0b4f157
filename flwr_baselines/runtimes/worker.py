"""A simulation worker: it holds the data and one model, and acts as any client it is given."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from clients.engine.plain import Engine, Order, Start, Trained
from clients.engine.stacks import StackEngine
from clients.generation import with_answers
from clients.protocol import Failure, Instruction, Tensors, Update
from clients.scoring import Tally
from clients.tasks.instruction import InstructionTuning
from clients.update_stack import StackReply
from clients.weights import write_tensors
from flwr_baselines.assembly.building.client_data import ClientData
from flwr_baselines.assembly.building.clients import ClientSpec, build_maker
from flwr_baselines.assembly.building.engine import build_engine
from flwr_baselines.assembly.building.network import Network

Done = tuple[Any, float, list[str]]
"""A job's result, the seconds that it took, and the engine's setbacks meanwhile."""


@dataclass(frozen=True)
class Job:
    """A call of a `Worker` method: `method(shared, own())`."""

    method: str
    shared: Any
    """The argument that many jobs have in common. It is sent to a worker only once."""
    own: Callable[[], Any]
    """Makes this job's own argument when it is sent, so that waiting jobs hold no client state."""
    cost: int = 0


class Worker:
    def __init__(self, engine: Engine, data: ClientData) -> None:
        self._engine, self._splits = engine, data.splits()
        self._batch_size = engine.factory.scoring.batch_size

    @classmethod
    def from_spec(cls, spec: ClientSpec, device: torch.device) -> "Worker":
        """Builds a worker from scratch, in a process other than the server's."""
        maker = build_maker(spec, Network.build(spec.model, device))
        return cls(build_engine(maker, spec.options, spec.dp_sgd), maker.data)

    def do(self, method: str, shared: Any, own: Any) -> Done:
        started = time.perf_counter()
        result = getattr(self, method)(shared, own)
        setbacks, self._engine.setbacks = self._engine.setbacks, []
        return result, time.perf_counter() - started, setbacks

    def close(self) -> None:
        self._engine.close()

    def train(
        self, instruction: Instruction, groups: Sequence[Sequence[Start]]
    ) -> list[list[Trained]]:
        return [self._engine.train(instruction, starts) for starts in groups]

    def train_as_matrix(
        self, instruction: Instruction, groups: Sequence[Tensor]
    ) -> list[StackReply]:
        """Trains stacks of clients. Each group holds the ids of one stack's clients."""
        engine = self._engine
        assert isinstance(engine, StackEngine)
        return [
            each for ids in groups for each in engine.train_as_matrix(instruction, ids.tolist())
        ]

    def train_each(self, frozen: Tensors, orders: Sequence[Order]) -> list[list[Trained]]:
        return [self._engine.train_each(orders)]

    def answer(
        self, instruction: Instruction, groups: Sequence[Sequence[Start]]
    ) -> list[list[Update | Failure]]:
        return [[self._engine.answer(instruction, start) for start in own] for own in groups]

    def assess(
        self, instruction: Instruction, groups: Sequence[Sequence[Start]]
    ) -> list[list[dict[str, Tally]]]:
        client = partial(self._engine.client, network=instruction.network)
        return [[client(k).assess(instruction, state) for k, state in starts] for starts in groups]

    def predict(self, weights: Tensors, piece: tuple[str, int, int, int | None]) -> Tensor:
        name, start, stop, network = piece
        split = self._splits[name]
        assert split.indices is not None
        examples = replace(split, indices=split.indices[start:stop])
        if network is not None:
            return self._engine.predict_with(network, weights, examples, self._batch_size)
        outputs, factory = (
            self._engine.predict(weights, examples, self._batch_size),
            self._engine.factory,
        )
        if not isinstance(examples.task, InstructionTuning):
            return outputs
        write_tensors(factory.model, weights)  # A lane may have scored them on its own model.
        return with_answers(outputs, factory.model, examples, factory.scoring)
