"""The three kinds of transform. Each sees the change of the trainable weights as one vector.

A client applies them in this order:

    local steps → `Transform`s → `Attack` → `Compressor` → the server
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
    """What a transform, attack or compressor knows about the update that it is working on.

    The hooks get it as the argument `passage`.
    """

    round: int = 0
    """The number of the round. The first round is 1."""
    client_id: int = 0
    """The id of the client whose update this is."""
    seed: int = 0
    """The run's seed. For random draws, use `generator` or `torch_generator`."""
    state: Tensors = field(default_factory=dict)
    """The tensors that this transform keeps for this client between rounds.

    It is empty at first. Whatever the transform leaves here is stored for the client's next round.
    """
    honest: Tensor | None = None
    """The changes of the round's honest clients, of shape (clients, n), for a colluding attack.

    If the round has no honest client, it holds the attackers' own changes. It is None for anything
    but an attack that sets `colludes`.
    """
    attackers: int = 0
    """The number of attackers among the round's clients, if the attack sets `colludes`."""
    _purpose: str = "transform"

    @classmethod
    def for_purpose(cls, purpose: str, **fields: Any) -> "TransformContext":
        """Make a context whose random draws differ from those of every other purpose."""
        return cls(_purpose=purpose, **fields)

    @cached_property
    def generator(self) -> np.random.Generator:
        """A random generator that depends on the seed, the transform, the round and the client."""
        return generator(self.seed, self._purpose, self.round, self.client_id)

    def torch_generator(self, device: torch.device) -> torch.Generator:
        """Make a torch generator that is seeded from `generator`.

        Use it for large draws, such as one number for each weight.

        Args:
            device: The device to draw on.

        Returns:
            A new generator on that device.
        """
        return torch.Generator(device).manual_seed(int(self.generator.integers(2**63)))


class Transform(ABC):
    """A step that alters a client's update after local training and before it is sent.

    A subclass implements `apply`. Transforms run before any attack and before compression.
    """

    @abstractmethod
    def apply(self, change: Tensor, passage: TransformContext) -> Tensor:
        """Alter the change that local training has made to the weights.

        Args:
            change: The trained weights minus the received weights. It is one vector of shape (n,)
                that holds all n trainable values, and no buffers.
            passage: The round, the client, a random generator and this transform's state.

        Returns:
            The change to send instead, of the same shape.
        """


class Attack(Transform):
    """The behaviour of a malicious client, for testing defences.

    An attacker trains on the examples that `poison` returns, and sends the change that `apply`
    returns. By default both leave their input unchanged, so a subclass overrides either or both.
    """

    colludes: ClassVar[bool] = False
    """Whether `apply` reads `passage.honest`, so that the whole cohort must train first."""
    needs_classes: ClassVar[bool] = False
    """Whether the attack needs a task with one class for each example."""

    def apply(self, change: Tensor, passage: TransformContext) -> Tensor:
        return change

    def poison(self, examples: Batch, classes: int, rng: np.random.Generator) -> Batch:
        """Alter an attacker's training examples. It is called once, before training.

        Args:
            examples: All of the client's training examples as they are stored, before augmentation
                and normalisation.
            classes: The number of classes, or 0 if the task has none.
            rng: A random generator for this client.

        Returns:
            The examples to train on. There must be as many as were given.
        """
        return examples

    def trigger(self, examples: Batch) -> Batch | None:
        """Make the examples on which the attack's success is measured.

        The score `attack_success` is the global model's accuracy on them.

        Args:
            examples: The whole test set, as it is stored.

        Returns:
            The triggered inputs with the labels that the attacker wants, or None for no such score.
        """
        return None

    def doubt(self, attackers: int, cohort: int) -> str | None:
        """Check before training whether the attack would be harmless with so few attackers.

        Args:
            attackers: The number of attackers to expect in a round.
            cohort: The number of clients in a round, including the attackers.

        Returns:
            A warning to show to the user, or None.
        """
        return None


class Compressor(ABC):
    """A way to encode the change of a model's weights in fewer bytes.

    A subclass implements `encode` and `decode`. The code, which is the tensors that `encode`
    returns, is what is sent, and its bytes are counted as traffic.
    """

    biased: ClassVar[bool] = False
    """Whether the decoded change is biased. If so, error feedback is on by default.

    That default is the config's `error_feedback: auto`.
    """
    fixed_size: ClassVar[bool] = False
    """Whether all codes for one model have the same shapes.

    The server then drops a code with other shapes. A subclass must set it again.
    """

    @abstractmethod
    def encode(self, change: Tensor, passage: TransformContext) -> Tensors:
        """Compress a change.

        Args:
            change: The change of all n trainable values, as one vector of shape (n,).
            passage: The round, the client, a random generator and this compressor's state.

        Returns:
            The code, as tensors by name. Every code must have the same names, and each tensor must
            keep its dtype and its number of axes.
        """

    @abstractmethod
    def decode(self, code: Tensors, size: int) -> Tensor:
        """Rebuild a change from its code. If it raises an error, the server drops the update.

        Args:
            code: The tensors that `encode` returned.
            size: The number n of values in the change.

        Returns:
            The change, of shape (n,).
        """

    def check(self, code: Tensors, size: int) -> None:
        """Reject a code that would crash a GPU in `decode`, such as by an index out of range.

        It is called for each code that arrives on the host. By default it accepts every code.

        Args:
            code: The tensors that arrived.
            size: The number of values in the change.

        Raises:
            ValueError: If the code is not safe to decode.
        """
        return

    def with_feedback(self) -> Self:
        """Return the compressor to use under error feedback. By default it is this one.

        Error feedback adds each round's compression error to the next round's change. That works
        only if the error has a smaller norm than the change.

        Raises:
            ValueError: If the compressor cannot work with error feedback.
        """
        return self
