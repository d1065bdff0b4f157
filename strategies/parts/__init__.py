"""The four kinds of part in a strategy: sampler → filter → weighting → server optimiser."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from clients.batch import Batch
from clients.examples import Examples
from clients.protocol import Tensors, Update
from clients.tasks.base import Task
from clients.update_stack import UpdateStack
from clients.vector import Rule, elementwise
from clients.weights import Layout


@dataclass(frozen=True)
class ServerSet:
    """The server's validation examples: their labels, and a way to run models on them.

    `logits` maps the tensors of m models to an m × examples × classes tensor.
    """

    labels: Tensor
    logits: Callable[[Sequence[Tensors]], Tensor]
    task: Task | None = None
    """Whose outputs and labels those are, if they are not of classes."""
    batches: Callable[..., Iterator[Batch]] | None = None
    """`batches(batch_size=250)` gives the examples in order, ready for a model, not augmented."""
    examples: Examples | None = None
    """The examples themselves, for a strategy that trains on them."""


@dataclass(frozen=True)
class Federation:
    """What a part may know of the experiment. `sizes[k]` is client k's training examples."""

    sizes: NDArray[np.int64]
    seed: int
    layout: Layout
    server_set: ServerSet | None = None
    poll_losses: Callable[[int, Iterable[int]], dict[int, float]] | None = None
    """`TensorStrategy.poll_losses`, for a sampler to call before it draws."""
    round_seconds: NDArray[np.float64] | None = None
    """Each client's simulated time for a round, if the run has a clock."""

    def total_examples(self) -> int:
        if not self.sizes.all():
            raise ValueError("this strategy needs every client to state its 'examples' property")
        return int(self.sizes.sum())


class Part:
    """A subclass that states a `name` can be asked for by it."""

    named: ClassVar[dict[str, type[Any]]]
    remembered: ClassVar[tuple[str, ...]] = ()
    """The attributes that cross rounds, and so belong in a checkpoint."""
    federation: Federation

    def __init_subclass__(cls, name: str | None = None) -> None:
        if Part in cls.__bases__:
            cls.named = {}
        if name is not None:
            cls.named[name] = cls

    @classmethod
    def choose(cls, part: str | Self) -> Self:
        if not isinstance(part, str):
            return part
        if part not in cls.named:
            raise ValueError(f"there is no {cls.__name__} {part!r}; choose from {list(cls.named)}")
        chosen: Self = cls.named[part]()
        return chosen

    def start(self, federation: Federation) -> None:
        """Called once the clients are known, before round 1 and before `load_state_dict`."""
        self.federation = federation

    def state_dict(self) -> dict[str, Any]:
        """Tensors, arrays and JSON values, in dictionaries and lists."""
        return {name: getattr(self, name) for name in self.remembered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.remembered:
            setattr(self, name, state[name])


class Sampler(Part, ABC):
    draws_by_size: ClassVar[bool] = False
    needs_rewards: ClassVar[bool] = False
    polls: ClassVar[bool] = False
    """Whether it calls `poll_losses`, which privacy does not cover."""
    needs_losses: ClassVar[bool] = False
    """Whether `observe` is to be called. The clients then also log `train_loss_square`, the mean
    of their examples' squared losses. Privacy does not cover that."""
    largest_cohort: int | None = None
    available_clients: NDArray[np.bool_] | None = None
    """Who can be drawn now, unless all can. Anyone else that it draws does not answer."""

    @abstractmethod
    def sample(self, server_round: int, count: int, rng: np.random.Generator) -> Iterable[int]:
        """The ids of the cohort. One that is drawn twice trains once and counts twice."""

    def reward(self, client_id: int, kept: bool) -> None:
        """Called for each client that answered, when there is a filter."""

    def observe(self, update: Update) -> None:
        """Sees each sound update with its logs, if the sampler declares `needs_losses`."""

    def restrict_to(self, available: NDArray[np.bool_] | None) -> None:
        """Called before a draw, with the new value of `available_clients`."""
        self.available_clients = available

    def estimates(self) -> NDArray[np.float64] | None:
        """What the sampler has learnt of each client, for the run folder."""
        return None


class Filter(Part, ABC):
    needs_server_set: ClassVar[bool] = True
    needs_classes: ClassVar[bool] = False
    """Whether it needs a task with one class for each example."""
    needs_output_rows: ClassVar[bool] = False
    """Whether it needs a model's outputs as rows, and so cannot take masks or other arrays."""

    @abstractmethod
    def select(self, updates: Sequence[Update]) -> Sequence[Update]:
        """The updates to average: at least one."""


class Weighting(Part, ABC):
    weighs_by_size: ClassVar[bool] = False
    streams: ClassVar[bool] = True
    """Whether it reads the updates one by one, and does not keep them."""
    smallest_cohort = 1
    """A smaller `clients_per_round` is refused."""
    kept_clients: list[int] | None = None
    """The clients that its last average chose, if it chooses. They are logged as `kept`."""
    adds_noise: ClassVar[bool] = False
    """Whether it adds noise for privacy. The server then takes a step even in a round where no
    client answers, and takes no integer buffer from the clients."""

    @abstractmethod
    def average(self, updates: Iterable[Update], current: Tensors) -> Tensors:
        """One tensor for each in `current`, which are the global model's float tensors.

        The updates come in id order and can be read once. Memory stays flat unless they are kept.
        """

    def average_stacks(self, stacks: Iterable[UpdateStack], current: Tensors) -> Tensors:
        """The same average, from stacks that hold many clients' updates each.

        Overriding it is optional. It makes rounds with large cohorts faster under `runtime.fast`.
        A client that was drawn twice has two rows.
        """
        raise NotImplementedError


class ServerOptimizer(Part, ABC):
    @abstractmethod
    def step(self, weights: Tensors, gradient: Tensors) -> Tensors:
        """New weights, from the pseudo-gradient g = w − average. All are float64."""

    def advance(self, weights: Tensors, average: Tensors) -> Tensors:
        w, g = elementwise(lambda w, a: (w := w.double(), w - a), weights, average)
        return self.step(w, g)

    def apply_rule(self, rule: Rule, w: Tensors, g: Tensors, **first: float) -> Tensors:
        """One step on whole vectors: `rule(w, g, *moments)` gives the next w and moments.

        The moments are the attributes that `first` names, with the values that they start at.
        """
        moments = []
        for attribute, value in first.items():
            known = getattr(self, attribute)
            unseen = {name: _filled(g[name], value) for name in g if name not in known}
            moments.append(known | unseen if unseen else known)
        stepped, *advanced = elementwise(lambda g, w, *rest: rule(w, g, *rest), g, w, *moments)
        for attribute, old, new in zip(first, moments, advanced, strict=True):
            setattr(self, attribute, new if len(new) == len(old) else old | new)
        return stepped


def _filled(like: Tensor, value: float) -> Tensor:
    return torch.full_like(like, complex(value, value) if like.is_complex() else value)
