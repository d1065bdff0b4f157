"""What a client's hooks see during one round."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from flwr.common import Scalar
from torch import Tensor, nn

from clients.examples import Batch, Examples
from clients.protocol import Tensors, generator
from clients.vector import copy_into, frozen_in
from clients.weights import base_of, hold_frozen, sharing, tensors_of

T = TypeVar("T")
Backward = Callable[[Batch], Tensor]

_COPIES = "_frozen_copies"


@dataclass(kw_only=True)
class Context:
    round: int
    client_id: int
    seed: int
    lr: float
    model: nn.Module
    parameters: Tensors
    """The model's trainable parameters, by name."""
    data: Examples
    received: Tensors
    """The global model. Read only."""
    extras: Tensors
    """Further tensors from the server. Read only."""
    config: dict[str, Scalar]
    """Plain values from the server."""
    state: Tensors
    """What this client left here in its last round; whatever is here at the end is stored."""
    constants: Tensors = field(default_factory=dict)
    """This client's own tensors for the loss and gradient hooks, set before training."""
    reply: Tensors = field(default_factory=dict)
    """Further tensors for the server."""
    steps: int = 0
    """Local steps taken so far."""
    buffers: Tensors = field(default_factory=dict)
    """The model's other tensors that training may change, by name."""
    variables: Tensors = field(default_factory=dict)
    """Like `constants`, but a step may write to them. The optimiser steps any with a gradient."""
    _logs: dict[str, list[Tensor]] = field(default_factory=dict)
    terms: tuple[Any, ...] = ()
    """The `Term`s that the server has added to the objective."""
    counted_examples: int | None = None
    """The weight of this client's update, where the server weighs by size. By default it is the
    number of the client's training examples. A hook that trains on fewer may lower it."""
    trains_a_part: bool = False
    """Whether `parameters` are only some of those that the model trains otherwise."""

    @cached_property
    def generator(self) -> np.random.Generator:
        """For a method's own draws; using it changes neither batch order nor augmentation."""
        return self.stream("hooks")

    def stream(self, purpose: str) -> np.random.Generator:
        """A new generator that depends on the seed, the purpose, the round and the client."""
        return generator(self.seed, purpose, self.round, self.client_id)

    def config_as(self, kind: type[T]) -> T:
        """`config` as the dataclass that the strategy's `client_settings` returns."""
        declared: Any = kind
        return kind(
            **{f.name: self.config[f.name] for f in fields(declared) if f.name in self.config}
        )

    def gradients(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Name, value and gradient of each parameter that has a gradient in this step."""
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                yield name, parameter, parameter.grad

    def gradient_of(self, backward: Backward, batch: Batch) -> tuple[Tensor, Tensors]:
        """The batch's loss and its gradient by name, apart from the gradients that there are."""
        held = [(each, each.grad) for each in (*self.parameters.values(), *self.variables.values())]
        for tensor, _ in held:
            tensor.grad = None
        loss = backward(batch)
        found = {name: gradient.to_dense() for name, _, gradient in self.gradients()}
        for tensor, earlier in held:
            tensor.grad = earlier
        return loss, found

    @contextmanager
    def detour(self) -> Iterator[None]:
        """Afterwards the parameters and the buffers have the values that they had before."""
        own = self.parameters | self.buffers
        before = {name: tensor.detach().clone() for name, tensor in own.items()}
        yield
        copy_into(own, before)

    def frozen_copy(self, name: str, tensors: Mapping[str, Tensor] | None = None) -> nn.Module:
        """A copy of the model in evaluation mode. Without `tensors`, as last loaded."""
        # They live with the model, so that no client pays for building one.
        if not hasattr(self.model, _COPIES):
            vars(self.model)[_COPIES] = {}
        copies: dict[str, nn.Module] = getattr(self.model, _COPIES)
        if name not in copies:
            memo: dict[int, Any] = {id(copies): {}} | sharing(base_of(self.model).values())
            copies[name] = copy.deepcopy(self.model, memo).requires_grad_(False).eval()
        if tensors is not None:
            frozen, entries = frozen_in(self.received), copies[name].state_dict()
            hold_frozen(copies[name], entries, frozen)
            fixed: Tensors = frozen or {}
            own = {n: t for n, t in tensors_of(self.model).items() if n not in fixed}
            copy_into(entries, own | {n: t for n, t in tensors.items() if t is not fixed.get(n)})
        return copies[name]

    def log(self, name: str, value: float | Tensor) -> None:
        """Report a number. The client sends the mean of all values logged under the name."""
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=torch.float64)
        self._logs.setdefault(name, []).append(value.detach())

    def logged(self) -> dict[str, float]:
        """The mean of the values logged so far under each name."""
        return {name: mean.item() for name, mean in self.log_means().items()}

    def log_means(self) -> Tensors:
        """The same means as tensors. Unlike `logged`, this does not wait for a GPU."""
        return {name: mean_of(values) for name, values in self._logs.items()}

    def with_own_logs(self, **changes: Any) -> "Context":
        """A copy with those fields changed, for a further pass whose logs are kept apart."""
        return replace(self, _logs={}, **changes)


def logs_of(ctx: Context) -> dict[str, list[Tensor]]:
    """Every logged value, by name. An engine adds to this what its replayed steps have logged."""
    return ctx._logs  # noqa: SLF001


def mean_of(values: list[Tensor]) -> Tensor:
    if len(values) == 1 and not values[0].ndim:
        return values[0].double()
    return torch.stack(values).double().mean()
