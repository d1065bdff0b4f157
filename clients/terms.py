"""A change to the local objective that any method can take on, beside any other.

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
    """A frozen dataclass of plain values. Its hooks may read what a `replayable` client's may."""

    name: ClassVar[str] = ""
    needs_classes: ClassVar[bool] = False
    needs_features: ClassVar[bool] = False
    stackable: ClassVar[bool] = False
    """Whether its hooks take a leading axis of clients, and use no frozen copy."""
    per_example: ClassVar[bool] = False
    """Whether an example's gradient depends on no other example, as DP-SGD needs."""

    def before_training(self, ctx: Context) -> None:
        """The model holds the global weights."""

    def calibrate(self, ctx: Context, logits: Tensor) -> Tensor:
        """The logits that the task's loss is to see."""
        return logits

    def penalty(
        self, ctx: Context, batch: Batch, logits: Tensor, features: Tensor | None
    ) -> Tensor | None:
        """What is added to the loss. The logits are the model's own."""
        return None

    def backward(self, ctx: Context, batch: Batch, backward: Backward) -> Tensor:
        """Stands in for `backward(batch)`, and may move the weights meanwhile."""
        return backward(batch)

    def add_gradient(self, ctx: Context) -> None:
        """Add the term's own gradient to `ctx.gradients()`, in place and before any clipping."""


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
    """Only among the classes that this process has: nothing is imported on a server's word."""
    if _KEY not in config:
        return ()
    kinds, named = {_name(kind): kind for kind in known_terms()}, json.loads(str(config[_KEY]))
    for name in (name for name, _ in named if name not in kinds):
        raise ValueError(f"the server asks for the term {name}, whose module is not imported here")
    return tuple(kinds[name](**keys) for name, keys in named)


def _name(kind: type[Term]) -> str:
    return str(vars(kind).get("name") or f"{kind.__module__}:{kind.__qualname__}")
