"""A simulation worker: it holds the data and one model, and plays whichever client it is given."""

import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clients.kernels.library import NoKernel
from clients.protocol import Failure, Instruction, Tensors, Update, write_tensors
from clients.scoring import Tally, predict
from flwr_baselines.assembly.clients import ClientFactory, Turn

Trained = tuple[Update | Failure, Tensors]


@dataclass(frozen=True)
class Job:
    """A call of a `Worker` method: `method(shared, own())`."""

    method: str
    shared: Any
    """The same object in many jobs; it travels to a worker once."""
    own: Callable[[], Any]
    """Called when the job is sent, so that waiting jobs hold no client state."""
    cost: int = 0


class Worker:
    def __init__(self, factory: ClientFactory) -> None:
        self._factory = factory
        self._splits = factory.splits()

    def do(self, method: str, shared: Any, own: Any) -> tuple[Any, float]:
        """A job's result, and the seconds that it took."""
        started = time.perf_counter()
        return getattr(self, method)(shared, own), time.perf_counter() - started

    def train(
        self, instruction: Instruction, stacks: Sequence[Sequence[Turn]]
    ) -> list[list[Trained]]:
        return [self._train_stack(instruction, turns) for turns in stacks]

    def assess(
        self, instruction: Instruction, stacks: Sequence[Sequence[Turn]]
    ) -> list[list[dict[str, Tally]]]:
        client = self._factory.client
        return [[client(k).assess(instruction, state) for k, state in turns] for turns in stacks]

    def predict(self, weights: Tensors, span: tuple[str, int, int]) -> Tensor:
        name, start, stop = span
        split = self._splits[name]
        assert split.indices is not None
        write_tensors(self._factory.model, weights)
        examples = replace(split, indices=split.indices[start:stop])
        return predict(self._factory.model, examples, self._factory.scoring.batch_size)

    def _train_stack(self, instruction: Instruction, turns: Sequence[Turn]) -> list[Trained]:
        try:
            return [*self._factory.train(instruction, turns)]
        except (MemoryError, torch.OutOfMemoryError, NoKernel):
            raise  # The machine's fault: leaving the client out would change the result.
        except Exception as error:
            if len(turns) == 1:
                return [(Failure(turns[0][0], describe_error(error)), {})]
        # Singly, so that one client's fault does not cost the others their round.
        return [result for turn in turns for result in self._train_stack(instruction, [turn])]


def describe_error(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(frame.filename).name}:{frame.lineno})"
