"""The three kinds of transform. Each sees the change of the trainable weights as one vector.

local steps → `Transform`s → `Attack` → `Compressor` → wire
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from clients.batch import Batch
from clients.protocol import Tensors, generator


@dataclass(kw_only=True)
class TransformContext:
    """What a transform knows of the change that passes it."""

    round: int = 0
    client_id: int = 0
    seed: int = 0
    state: Tensors = field(default_factory=dict)
    """What this transform left here in this client's last round. It is stored again afterwards."""
    honest: Tensor | None = None
    """For an attack that colludes: the honest changes of the cohort, one in each row."""
    attackers: int = 0
    """Likewise, how many of the cohort attack."""
    _purpose: str = "transform"

    @classmethod
    def for_purpose(cls, purpose: str, **fields: Any) -> "TransformContext":
        """One whose random draws differ from those of every other purpose."""
        return cls(_purpose=purpose, **fields)

    @cached_property
    def generator(self) -> np.random.Generator:
        """It depends on the seed, the transform, the round and the client."""
        return generator(self.seed, self._purpose, self.round, self.client_id)

    def torch_generator(self, device: torch.device) -> torch.Generator:
        """For as many draws as there are weights."""
        return torch.Generator(device).manual_seed(int(self.generator.integers(2**63)))


class Transform(ABC):
    @abstractmethod
    def apply(self, change: Tensor, passage: TransformContext) -> Tensor:
        """The change to send in its place."""


class Attack(Transform):
    """An attacker trains on what `poison` makes of its examples, and sends what `apply` gives."""

    colludes: ClassVar[bool] = False
    """Whether `apply` reads `passage.honest`, so that the whole cohort must train first."""
    needs_classes: ClassVar[bool] = False
    """Whether it needs a task with one class for each example."""

    def apply(self, change: Tensor, passage: TransformContext) -> Tensor:
        return change

    def poison(self, examples: Batch, classes: int, rng: np.random.Generator) -> Batch:
        """Once, on all of a client's training examples as stored. `classes` is 0 without any."""
        return examples

    def trigger(self, examples: Batch) -> Batch | None:
        """From the test set, what `attack_success` is the accuracy on."""
        return None

    def doubt(self, attackers: int, cohort: int) -> str | None:
        """A warning to give before training, if so many attackers in a cohort would do no harm."""
        return None


class Compressor(ABC):
    """What `encode` gives is what crosses the wire, and its bytes are those that are counted."""

    biased: ClassVar[bool] = False
    """Whether `error_feedback: auto` is on."""
    fixed_size: ClassVar[bool] = False
    """Whether every code of one model has the same shapes. The server then drops any other code.
    A subclass must state it again."""

    @abstractmethod
    def encode(self, change: Tensor, passage: TransformContext) -> Tensors: ...

    @abstractmethod
    def decode(self, code: Tensors, size: int) -> Tensor:
        """`size` values. An error here drops the update."""

    def check(self, code: Tensors, size: int) -> None:
        """Raise a ValueError for values that a GPU would not survive, such as a wild index.

        It gets each code that arrives on the host.
        """
        return

    def with_feedback(self) -> Self:
        """Its form under error feedback, which needs an error that is shorter than the change."""
        return self
