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
    """The examples that the server holds, with a way to run models on them.

    A filter uses them to evaluate the clients' models, and a method such as FedDF trains on them. A
    run takes them out of the training set before it is split over the clients.
    """

    labels: Tensor
    """The labels of the examples, in order."""
    logits: Callable[[Sequence[Tensors]], Tensor]
    """A function that runs models on the examples.

    Given the tensors of m models, it returns a tensor of shape m × examples × classes.
    """
    task: Task | None = None
    """The task that the outputs and labels belong to, or None for plain classification."""
    batches: Callable[..., Iterator[Batch]] | None = None
    """A function that yields the examples in order, as in `batches(batch_size=250)`.

    The mini-batches are ready for a model, and are not augmented.
    """
    examples: Examples | None = None
    """The examples themselves, for a strategy that trains on them."""


@dataclass(frozen=True)
class Federation:
    """What a sampler, filter, weighting or server optimiser may know about the experiment.

    Each part gets it in `start`, and can read it afterwards as `self.federation`.
    """

    sizes: NDArray[np.int64]
    """Each client's number of training examples, by id. All are 0 if they are not known.

    Its length is the number of clients.
    """
    seed: int
    """The seed of the run."""
    layout: Layout
    """The role of each of the model's tensors, such as trainable, buffer, frozen or local."""
    server_set: ServerSet | None = None
    """The examples that the server holds, or None if it has none."""
    poll_losses: Callable[[int, Iterable[int]], dict[int, float]] | None = None
    """The strategy's `poll_losses`, which a sampler may call before it draws.

    `poll_losses(server_round, client_ids)` returns the global model's mean training loss for each
    client that answers.
    """
    round_seconds: NDArray[np.float64] | None = None
    """Each client's simulated time for a round, if the run has a clock."""

    def total_examples(self) -> int:
        """Return the number of training examples of all clients together.

        Raises:
            ValueError: If the size of any client is not known.
        """
        if not self.sizes.all():
            raise ValueError("this strategy needs every client to state its 'examples' property")
        return int(self.sizes.sum())


class Part:
    """The base class of samplers, filters, weightings and server optimisers.

    A subclass that states a name, as in `class Median(Weighting, name="median")`, can be chosen by
    that name.
    """

    named: ClassVar[dict[str, type[Any]]]
    """The subclasses that have stated a name, by name. Each kind of part has its own table."""
    remembered: ClassVar[tuple[str, ...]] = ()
    """The names of the attributes that the part keeps from one round to the next.

    They are saved in each checkpoint, and restored when a run resumes.
    """
    federation: Federation
    """What the part may know about the experiment. It is set by `start`."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if Part in cls.__bases__:
            cls.named = {}
        if name is not None:
            cls.named[name] = cls

    @classmethod
    def choose(cls, part: str | Self) -> Self:
        """Return a part, given either its name or the part itself.

        Args:
            part: A name, which gives a new part with its default settings, or a part, which is
                returned as it is.

        Raises:
            ValueError: If no part of this kind has that name.
        """
        if not isinstance(part, str):
            return part
        if part not in cls.named:
            raise ValueError(f"there is no {cls.__name__} {part!r}; choose from {list(cls.named)}")
        chosen: Self = cls.named[part]()
        return chosen

    def start(self, federation: Federation) -> None:
        """Prepare for the first round, once the clients are known.

        It is called before round 1 and before `load_state_dict`. An override must call
        `super().start(federation)`.

        Args:
            federation: What the part may know about the experiment.
        """
        self.federation = federation

    def state_dict(self) -> dict[str, Any]:
        """Return the part's state for a checkpoint: by default, the attributes in `remembered`.

        The state may hold tensors, arrays and JSON values, nested in dictionaries and lists.
        """
        return {name: getattr(self, name) for name in self.remembered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state that `state_dict` returned."""
        for name in self.remembered:
            setattr(self, name, state[name])


class Sampler(Part, ABC):
    """The part of a strategy that draws the clients who train in a round (the cohort).

    A subclass implements `sample`. A sampler that learns can also override `reward` or `observe`,
    and lists its state in `remembered`.
    """

    draws_by_size: ClassVar[bool] = False
    """Whether clients with more examples are drawn more often.

    Such a sampler is refused with a weighting that has `weighs_by_size`, because size would count
    twice.
    """
    needs_rewards: ClassVar[bool] = False
    """Whether the sampler learns from `reward`. The strategy must then have a filter."""
    polls: ClassVar[bool] = False
    """Whether the sampler calls `federation.poll_losses`, which privacy does not cover."""
    needs_losses: ClassVar[bool] = False
    """Whether the strategy should call `observe` with each update.

    The clients then also log `train_loss_square`, the mean of their examples' squared losses.
    Differential privacy does not cover that value.
    """
    largest_cohort: int | None = None
    """The largest `clients_per_round` that the sampler supports, or None for no limit."""
    available_clients: NDArray[np.bool_] | None = None
    """For each client, whether it can be reached now. It is None if all clients can.

    A client that is drawn while it is unavailable does not answer.
    """

    @abstractmethod
    def sample(self, server_round: int, count: int, rng: np.random.Generator) -> Iterable[int]:
        """Draw the clients for one round.

        Args:
            server_round: The number of the round, counted from 1.
            count: How many clients to draw.
            rng: A generator that is seeded for this round. Draw from it to keep runs repeatable.

        Returns:
            The ids of the drawn clients, in any order. A client that is drawn twice trains once,
            and counts twice in the average.
        """

    def reward(self, client_id: int, kept: bool) -> None:
        """Learn whether the filter kept a client's update. By default it does nothing.

        If the strategy has a filter, this is called for each client that answered.

        Args:
            client_id: The client that answered.
            kept: Whether the filter kept its update.
        """

    def observe(self, update: Update) -> None:
        """Learn from a valid update and its `logs`. It is called only if `needs_losses` is set."""

    def restrict_to(self, available: NDArray[np.bool_] | None) -> None:
        """Called before a draw, with the new value of `available_clients`."""
        self.available_clients = available

    def estimates(self) -> NDArray[np.float64] | None:
        """Return what the sampler has learnt, as one number per client, or None by default.

        The numbers are saved in the run folder, as each client's `estimate`.
        """
        return None


class Filter(Part, ABC):
    """The part of a strategy that chooses which of a round's updates are averaged.

    A subclass implements `select`. If that never changes an update's tensors in place, the subclass
    may set `only_reads_updates = True`, which avoids copying frozen tensors.
    """

    needs_server_set: ClassVar[bool] = True
    """Whether the filter uses `federation.server_set`. The server must then hold examples."""
    needs_classes: ClassVar[bool] = False
    """Whether the filter needs a task with one class for each example."""
    needs_output_rows: ClassVar[bool] = False
    """Whether the filter needs a model's outputs as rows, and not as masks or other arrays."""

    @abstractmethod
    def select(self, updates: Sequence[Update]) -> Sequence[Update]:
        """Choose the updates to average.

        Args:
            updates: The round's valid updates, one for each client that answered, in id order.

        Returns:
            The updates to keep, in any order. There must be at least one.
        """


class Weighting(Part, ABC):
    """The part of a strategy that averages the clients' models.

    A subclass implements `average`. For an ordinary weighted mean it is simpler to subclass
    `WeightedMean`. A subclass that never changes an update's tensors in place may set
    `only_reads_updates = True`, which avoids copying frozen tensors.
    """

    weighs_by_size: ClassVar[bool] = False
    """Whether clients with more examples count for more.

    Such a weighting is refused with a sampler that has `draws_by_size`, because size would count
    twice.
    """
    streams: ClassVar[bool] = True
    """Whether `average` reads the updates one at a time, without holding them all in memory."""
    smallest_cohort = 1
    """The smallest `clients_per_round` that the weighting supports."""
    kept_clients: list[int] | None = None
    """The ids of the clients in the last average, if the weighting chooses among them.

    They are logged as `kept`.
    """
    adds_noise: ClassVar[bool] = False
    """Whether the weighting adds noise for differential privacy.

    The server then takes a step even in a round where no client answers, and takes no integer
    buffer from the clients.
    """

    @abstractmethod
    def average(self, updates: Iterable[Update], current: Tensors) -> Tensors:
        """Average the clients' models.

        Args:
            updates: The kept updates, in id order. A client that was drawn twice appears twice.
                They can be read only once. Memory does not grow with their number unless this
                method holds on to them.
            current: The global model's trainable tensors and float buffers, before this round's
                step.

        Returns:
            The average, with one tensor for each name in `current`.
        """

    def average_stacks(self, stacks: Iterable[UpdateStack], current: Tensors) -> Tensors:
        """Compute the same result as `average`, from stacks of updates.

        Overriding it is optional. It makes rounds with large cohorts faster under `runtime.fast`.

        Args:
            stacks: The updates. Each tensor of a stack has one row for each of many clients. A
                client that was drawn twice has two rows.
            current: As for `average`.

        Returns:
            The average, with one tensor for each name in `current`.
        """
        raise NotImplementedError


class ServerOptimizer(Part, ABC):
    """The part of a strategy that moves the global model, given the clients' average.

    It treats g = w − average as a gradient (the pseudo-gradient), where w is the global model. Only
    trainable tensors pass through it. A subclass implements `step`, often with `apply_rule`, and
    lists its state, such as momentum, in `remembered`.
    """

    @abstractmethod
    def step(self, weights: Tensors, gradient: Tensors) -> Tensors:
        """Take one optimiser step.

        Args:
            weights: The trainable tensors w of the global model, in float64.
            gradient: The pseudo-gradient g = w − average, in float64, under the same names.

        Returns:
            The new trainable tensors, in float64.
        """

    def advance(self, weights: Tensors, average: Tensors) -> Tensors:
        """Form the pseudo-gradient in float64, and call `step`. The strategy calls this method.

        Args:
            weights: The trainable tensors of the global model.
            average: The result of the strategy's weighting.

        Returns:
            The new trainable tensors.
        """
        w, g = elementwise(lambda w, a: (w := w.double(), w - a), weights, average)
        return self.step(w, g)

    def apply_rule(self, rule: Rule, w: Tensors, g: Tensors, **first: float) -> Tensors:
        """Apply an element-wise update rule to all tensors, and keep the optimiser's moments.

        For example, this is the `step` of an optimiser with momentum, whose constructor has set
        `self.v = {}`::

            def rule(w, g, v):
                v = 0.9 * v + g
                return w - v, v

            return self.apply_rule(rule, weights, gradient, v=0.0)

        Args:
            rule: A function `rule(w, g, *moments)` that returns the next w and then the next
                moments. It gets flat vectors, so it must treat every element alike.
            w: The weights.
            g: The pseudo-gradient.
            **first: For each moment, in the order in which `rule` takes them, the name of the
                attribute that holds it and the value that it starts at. These attributes are
                updated.

        Returns:
            The new weights.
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
