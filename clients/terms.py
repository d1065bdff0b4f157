"""Terms: changes to the local objective that can be added to any method, and combined.

The server names its terms in each instruction, so the ordinary client computes them all.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, ClassVar

from flwr.common import Scalar
from torch import Tensor

from clients.batch import Batch
from clients.context import Backward, Context
from clients.protocol import SETTINGS

_KEY = "loss_terms"


@dataclass(frozen=True)
class Term:
    """A change to the local objective, such as FedProx's, that can be added to any method.

    Write a subclass as a frozen dataclass, and override the hooks that it needs. Its fields are its
    hyperparameters. They must be plain values, because the server sends them as JSON. The hooks
    that run during a step may read only what `Client.replayable` allows.
    """

    name: ClassVar[str] = ""
    """The name under which the term is sent.

    If a class sets none, it is `module:Class`.
    """
    needs_classes: ClassVar[bool] = False
    """Whether the term needs a task with one class for each example."""
    needs_features: ClassVar[bool] = False
    """Whether `penalty` needs the features, which are the input of the model's head."""
    stackable: ClassVar[bool] = False
    """Whether the hooks handle a leading axis of clients and use no frozen copy, as stacks need."""
    per_example: ClassVar[bool] = False
    """Whether an example's gradient depends on no other example, as DP-SGD needs."""

    def before_training(self, ctx: Context) -> None:
        """Prepare for a round, for example by filling `ctx.constants`. By default it does nothing.

        The model holds the global weights. It is called before the client's `before_training`.

        Args:
            ctx: The context of this round.
        """

    def calibrate(self, ctx: Context, logits: Tensor) -> Tensor:
        """Change the logits before the task's loss is computed. By default they stay unchanged.

        Args:
            ctx: The context of this round.
            logits: The logits after any earlier terms, of shape (batch, classes) in classification.

        Returns:
            New logits of the same shape.
        """
        return logits

    def penalty(
        self, ctx: Context, batch: Batch, logits: Tensor, features: Tensor | None
    ) -> Tensor | None:
        """Compute a penalty to add to the loss of a mini-batch.

        Args:
            ctx: The context of this round.
            batch: The mini-batch.
            logits: The model's own outputs, before any `calibrate`.
            features: The input of the model's head, with one row for each example. It may be None
                unless the term sets `needs_features`.

        Returns:
            A scalar tensor (of shape (K,) in a stack of K clients), or None to add nothing.
        """
        return None

    def backward(self, ctx: Context, batch: Batch, backward: Backward) -> Tensor:
        """Run a step's forward and backward pass. By default it calls `backward(batch)`.

        Override it to take the gradient at other weights, as FedSAM does with `ctx.detour()`.

        Args:
            ctx: The context of this round.
            batch: The mini-batch.
            backward: A function that takes a batch, adds the gradients of the loss to the
                parameters' `grad`, and returns the loss.

        Returns:
            The loss of the batch.
        """
        return backward(batch)

    def add_gradient(self, ctx: Context) -> None:
        """Add the term's own gradient to the step's gradients, in place and before any clipping.

        By default it does nothing.

        Args:
            ctx: The context of this round. `ctx.gradients()` gives the gradients.
        """


def gradient_terms(ctx: Context) -> list[Term]:
    """The terms that have an `add_gradient` hook.

    A plain `mu` in the config is short for the term fedprox. That is how a strategy's `mu` travels,
    and it lets any Flower strategy ask for FedProx. A `mu` among a strategy's own
    `client_settings` means whatever that strategy wants it to mean.
    """
    terms = [term for term in ctx.terms if type(term).add_gradient is not Term.add_gradient]
    if ctx.config.get("mu") and f"{SETTINGS}mu" not in ctx.config:
        terms.append(_term_named("fedprox")(mu=ctx.config["mu"]))
    return terms


@cache
def _term_named(name: str) -> Any:
    return next(kind for kind in known_terms() if _name(kind) == name)


def known_terms(base: type[Term] = Term) -> Iterator[type[Term]]:
    for kind in base.__subclasses__():
        yield from (kind, *known_terms(kind))


def as_config(terms: Iterable[Term]) -> dict[str, Scalar]:
    named = [(_name(type(term)), asdict(term)) for term in terms]
    return {_KEY: json.dumps(named)} if named else {}


def terms_in(config: Mapping[str, Scalar]) -> tuple[Term, ...]:
    """Build the terms that a config names.

    Only classes that this process has already imported count. A server cannot cause an import.
    """
    if _KEY not in config:
        return ()
    kinds, named = {_name(kind): kind for kind in known_terms()}, json.loads(str(config[_KEY]))
    for name in (name for name, _ in named if name not in kinds):
        raise ValueError(f"the server asks for the term {name}, whose module is not imported here")
    return tuple(kinds[name](**keys) for name, keys in named)


def _name(kind: type[Term]) -> str:
    return str(vars(kind).get("name") or f"{kind.__module__}:{kind.__qualname__}")
