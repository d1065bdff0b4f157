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
    """Everything that a client's hooks can read and write during one round.

    A new context is made for each client and round, and is passed to each hook as `ctx`. Only
    `state` lasts until the client's next round. Besides the model, `reply` and the values given to
    `log` go to the server.
    """

    round: int
    """The number of the round. The first round is 1."""
    client_id: int
    """The id of this client."""
    seed: int
    """The run's seed. For random draws, use `generator` or `stream`."""
    lr: float
    """The learning rate of this round, after the schedule."""
    model: nn.Module
    """The model that is being trained. It starts the round with the received weights."""
    parameters: Tensors
    """The model's trainable parameters by name. These are the live tensors, not copies.

    In a stack of K clients, each has a leading axis of size K.
    """
    data: Examples
    """The client's training examples. `before_training` may replace them for this round."""
    received: Tensors
    """The global model as the server sent it, by `state_dict` name. Do not write to it.

    It has no entries for the client's local tensors.
    """
    extras: Tensors
    """Further tensors from the server, which are `Instruction.extras`. Do not write to them."""
    config: dict[str, Scalar]
    """Plain values from the server, such as hyperparameters. See also `config_as`."""
    state: Tensors
    """The tensors that this client keeps between rounds. It is empty in the first round.

    Whatever is here at the end of the round is stored for the client's next round.
    """
    constants: Tensors = field(default_factory=dict)
    """This client's own tensors for the loss and gradient hooks to read.

    Set them in `before_training`, and do not change them during the steps. In a stack of K clients,
    each has a leading axis of size K.
    """
    reply: Tensors = field(default_factory=dict)
    """Further tensors to send to the server, which gets them as `Update.extras`."""
    steps: int = 0
    """The number of local steps taken so far in this round."""
    buffers: Tensors = field(default_factory=dict)
    """The model's other tensors that training may change, such as batch-norm statistics."""
    variables: Tensors = field(default_factory=dict)
    """This client's own tensors that a step may write to, unlike `constants`.

    The optimiser also steps any variable that has a gradient. To keep the variables for the next
    round, put them into `state`.
    """
    _logs: dict[str, list[Tensor]] = field(default_factory=dict)
    terms: tuple[Any, ...] = ()
    """The `Term` objects that the server has added to the local objective."""
    counted_examples: int | None = None
    """The weight of this client's update when the server averages by size.

    None means the number of the client's training examples. A hook that trains on fewer examples
    may set a lower number.
    """
    trains_a_part: bool = False
    """Whether `parameters` are only some of those that the model trains otherwise."""

    @cached_property
    def generator(self) -> np.random.Generator:
        """The random generator for a method's own draws in this round.

        Drawing from it changes neither the order of the batches nor the augmentation.
        """
        return self.stream("hooks")

    def stream(self, purpose: str) -> np.random.Generator:
        """Make a new random generator that depends on the seed, the round and the client.

        Args:
            purpose: Any name. Different names give independent draws, and the same name gives the
                same draws again.

        Returns:
            The generator.
        """
        return generator(self.seed, purpose, self.round, self.client_id)

    def config_as(self, kind: type[T]) -> T:
        """Read `config` as the dataclass that the strategy's `client_settings` returns.

        Args:
            kind: The dataclass. A field that `config` lacks takes its default.

        Returns:
            An instance of `kind`.
        """
        declared: Any = kind
        return kind(
            **{f.name: self.config[f.name] for f in fields(declared) if f.name in self.config}
        )

    def gradients(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Iterate over the parameters that have a gradient in this step.

        Yields:
            The name, the parameter and its gradient. The gradient may be changed in place.
        """
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                yield name, parameter, parameter.grad

    def gradient_of(self, backward: Backward, batch: Batch) -> tuple[Tensor, Tensors]:
        """Compute a batch's gradient separately, leaving each parameter's `grad` as it was.

        Args:
            backward: The function that `Client.fill_gradients` or `Term.backward` was given.
            batch: The examples to take the gradient on.

        Returns:
            The batch's loss, and the gradient of each parameter that has one, by name.
        """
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
        """Open a `with` block after which the parameters and buffers get their old values back.

        Use it to take a gradient at other weights. Gradients computed inside the block are kept.
        """
        own = self.parameters | self.buffers
        before = {name: tensor.detach().clone() for name, tensor in own.items()}
        try:
            yield
        finally:
            copy_into(own, before)

    def frozen_copy(self, name: str, tensors: Mapping[str, Tensor] | None = None) -> nn.Module:
        """Return a copy of the model that is in evaluation mode and needs no gradients.

        Use it for a teacher or an earlier model. Clients that share a model share its copies, so
        load the copy in `before_training`, and fetch it by its name alone in `loss`.

        Args:
            name: The name of the copy. Each name has a copy of its own.
            tensors: The weights to load, such as `ctx.received`. A tensor that is missing is taken
                from the current model. With None, the copy stays as it was last loaded.

        Returns:
            The copy.
        """
        # The copies are kept on the model, so that they are not built again for each client.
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
        """Report a number. The client sends the mean of all values logged under the name.

        Args:
            name: The key in `Update.logs`.
            value: A number or a tensor. Passing a tensor avoids waiting for a GPU.
        """
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=torch.float64)
        self._logs.setdefault(name, []).append(value.detach())

    def logged(self) -> dict[str, float]:
        """Return the mean of the values logged so far under each name."""
        return {name: mean.item() for name, mean in self.log_means().items()}

    def log_means(self) -> Tensors:
        """Return the means of `logged` as tensors. Unlike `logged`, it does not wait for a GPU."""
        return {name: mean_of(values) for name, values in self._logs.items()}

    def with_own_logs(self, **changes: Any) -> "Context":
        """Copy the context for a further pass whose logs must not mix with this round's logs.

        Args:
            **changes: Fields that get other values in the copy.

        Returns:
            A shallow copy with empty logs. It shares the model and the other dictionaries.
        """
        return replace(self, _logs={}, **changes)


def logs_of(ctx: Context) -> dict[str, list[Tensor]]:
    """Every logged value, by name. An engine adds to this what its replayed steps have logged."""
    return ctx._logs  # noqa: SLF001


def mean_of(values: list[Tensor]) -> Tensor:
    if len(values) == 1 and not values[0].ndim:
        return values[0].double()
    return torch.stack(values).double().mean()
