"""The strategy that runs four parts in turn: sampler → filter → weighting → server optimiser."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from flwr.common import Scalar
from numpy.typing import NDArray
from pydantic import Field
from torch import nn

from clients.compatibility.table import conflict_of
from clients.compatibility.traits import Trait
from clients.methods.fedprox import Proximal
from clients.protocol import (
    LOSS_SQUARE,
    SETTINGS,
    Assignment,
    Instruction,
    Tensors,
    Update,
    generator,
)
from clients.terms import Term, as_config
from clients.vector import as_vector, copy_into, pairs
from clients.weights import Role, pack
from strategies.base import RoundReport, TensorStrategy
from strategies.connection import Connection
from strategies.method import NonNegative
from strategies.parts import (
    Federation,
    Filter,
    Part,
    Sampler,
    ServerOptimizer,
    ServerSet,
    Weighting,
)

Mu = Annotated[NonNegative, Field(description="The weight of the clients' proximal term.")]


class ComposedStrategy(TensorStrategy):
    """A strategy that is made of four parts. Most new methods are a subclass of it.

    In each round, the parts run in this order:

    1. The `Sampler` draws the clients that train, which are called the cohort.
    2. The `Filter`, if there is one, chooses which of their updates to keep.
    3. The `Weighting` averages the kept updates.
    4. The `ServerOptimizer` moves the trainable tensors, given that average. Float buffers take the
       average itself, and integer buffers take the clients' maximum.

    With the default parts, this is FedAvg. To write a method, replace a part or override hooks:

    - `extras` and `client_settings` send further tensors and hyperparameters to the clients.
    - `choose_views` and `client_view` send different models to different clients.
    - `expected_extras` and `observe` receive further tensors from the clients.
    - `end_of_round` updates the server's own state, and `remembered` saves it in checkpoints.

    Each part is given as an object, or as a name, which gives that part with its default settings.

    Args:
        model: The network whose tensors are the first global weights.
        sampler: How each round's clients are drawn.
        filter: Which updates are kept. None or "none" keeps all of them.
        weighting: How the kept updates are averaged.
        optimizer: How the server moves the global model, given the average.
        mu: The weight μ of the proximal term (μ/2)‖w_k − w‖² in the clients' loss, where w_k is a
            client's model and w is the model that it received. 0 turns the term off.
        terms: Further terms for the clients' objective. See `add_term`.
        server_set: The server's own examples, for a filter that evaluates models on them.
        **options: Passed on to `TensorStrategy`. `clients` is required.

    Raises:
        ValueError: If a part's name is unknown, if two parts cannot work together, or if
            `clients_per_round` does not suit the sampler or the weighting.
    """

    briefs_for_scores: ClassVar[bool] = False
    """Whether a client also gets `extras` and `client_settings` when its model is evaluated.

    Set it if a client needs them to make its own (personal) model.
    """
    _to_draw: int | None = None
    """How many clients to draw under a clock. Over-selection makes it exceed the usual number."""
    loss_terms: tuple[Term, ...] = ()
    """The terms that `add_term` has added."""
    only_reads_updates = True

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "client_view" in vars(cls):
            cls.sends_several_models = True

    def __init__(
        self,
        model: nn.Module,
        *,
        sampler: str | Sampler = "uniform",
        filter: str | Filter | None = None,
        weighting: str | Weighting = "samples",
        optimizer: str | ServerOptimizer = "sgd",
        mu: Mu = 0.0,
        terms: Sequence[Term] = (),
        server_set: ServerSet | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.sampler = Sampler.choose(sampler)
        self.filter = None if filter is None or filter == "none" else Filter.choose(filter)
        self.weighting = Weighting.choose(weighting)
        self.optimizer = ServerOptimizer.choose(optimizer)
        self.mu = mu
        self.server_set = server_set
        self.draws = np.zeros(self.clients, np.int64)
        """How often each client has been drawn so far, by id."""
        self.rewards = np.zeros(self.clients, np.int64)
        """How often the filter has kept each client's update so far, by id."""
        if self.sampler.needs_rewards and self.filter is None:
            conflict = conflict_of(Trait.NEEDS_REWARDS, Trait.NO_FILTER)
            raise ValueError(conflict.explain("a bandit sampler", "this strategy"))
        if self.sampler.draws_by_size and self.weighting.weighs_by_size:
            conflict = conflict_of(Trait.DRAWS_BY_SIZE, Trait.WEIGHS_BY_SIZE)
            raise ValueError(conflict.explain("the sampler", "the weighting"))
        if self.clients_per_round < (least := self.weighting.smallest_cohort):
            raise ValueError(f"this weighting needs a clients_per_round of at least {least}")
        if self.clients_per_round > (most := self.sampler.largest_cohort or self.clients):
            raise ValueError(f"this sampler draws at most {most} clients; lower clients_per_round")
        for term in terms:
            self.add_term(term)

    def add_term(self, term: Term) -> None:
        """Add a term to the objective that the clients minimise.

        Args:
            term: The term. Its settings are sent to the clients in every round.

        Raises:
            ValueError: If the strategy already has a term of that type. A `mu` other than 0 counts
                as a proximal term.
        """
        if type(term) in map(type, self.loss_terms) or (isinstance(term, Proximal) and self.mu):
            raise ValueError(f"it has the term {term.name or type(term).__name__} already")
        self.loss_terms = (*self.loss_terms, term)

    # Hooks

    def extras(self) -> Tensors:
        """Return further tensors to send to the cohort with the model. By default there are none.

        Clients read them as `ctx.extras`. SCAFFOLD sends its control variate in this way.
        """
        return {}

    def client_config(self, server_round: int) -> dict[str, Scalar]:
        """Return plain values to send to the cohort. Clients read them as `ctx.config`.

        By default they are `mu` and the fields of `client_settings`. To keep those, an override
        should add to the result of `super().client_config(server_round)`.

        Args:
            server_round: The number of the round, counted from 1.
        """
        return {"mu": self.mu} | self._settings_as_config(server_round)

    def client_settings(self, server_round: int) -> Any:
        """Return the method's hyperparameters for the clients, as a dataclass.

        This is the typed alternative to `client_config`. A client gets the dataclass back by
        calling `ctx.config_as` with its type.

        Args:
            server_round: The number of the round, counted from 1.

        Returns:
            A dataclass instance whose fields are plain values, or None, which is the default.
        """

    def client_view(self, server_round: int, client_id: int) -> Tensors:
        """Return the model to send to one client. By default it is the whole global model.

        Override it to send different models to different clients, and override `combine` or
        `observe` to map their updates back. The view is also the client's own model when it is
        evaluated, so this method must not change the strategy. Make any such change in
        `choose_views`.

        Args:
            server_round: The number of the round, counted from 1.
            client_id: The client that is sent the model.

        Returns:
            The model's tensors. Clients that are given the same object share one message.
        """
        return self.weights

    def choose_views(self, server_round: int, client_ids: list[int]) -> None:
        """Prepare the models that `client_view` will return. By default it does nothing.

        It is called once a round, after the cohort is drawn and before `client_view`. It may change
        the strategy, and may poll the clients with `poll_losses`.

        Args:
            server_round: The number of the round, counted from 1.
            client_ids: The distinct clients of the cohort, in id order.
        """

    def observe(self, update: Update) -> None:
        """Look at one client's update before it is averaged. By default it does nothing.

        `combine` calls it once for each valid update, in id order, whether or not the filter keeps
        that update. Use it to collect what the clients send in `update.extras`.

        Args:
            update: An update that has passed `find_fault`.
        """

    # A round

    def start(self, sizes: Sequence[int] | None) -> None:
        super().start(sizes)
        if self.private_parts is not None:
            self.sampler, self.weighting = self.private_parts.sampler, self.private_parts.weighting
        known = np.zeros(self.clients, np.int64) if self.sizes is None else self.sizes
        if self.filter is not None and self.filter.needs_server_set and self.server_set is None:
            raise ValueError("the filter needs a server_set to score the models on")
        federation = Federation(
            sizes=known,
            seed=self.seed,
            layout=self.layout,
            server_set=self.server_set,
            poll_losses=self.poll_losses,
            round_seconds=self.simulated_round_seconds,
        )
        for part in self._parts().values():
            part.start(federation)

    def start_with(self, connection: Connection) -> None:
        if self.filter is not None and self.filter.needs_server_set:
            self.server_set = connection.server_set or self.server_set
        super().start_with(connection)

    def plan_among(
        self, server_round: int, available: NDArray[np.bool_] | None, count: int
    ) -> list[Assignment]:
        self.sampler.restrict_to(available)
        self._to_draw = count
        return self.plan(server_round)

    def plan(self, server_round: int) -> list[Assignment]:
        rng = generator(self.seed, "cohort", server_round)
        count = self._to_draw or self.clients_per_round
        self.cohort = self.draw_from_sampler(server_round, count, rng)
        np.add.at(self.draws, np.array(self.cohort, int), 1)
        instruction = self.cohort_instruction(server_round)
        client_ids = list(dict.fromkeys(self.cohort))
        self.choose_views(server_round, client_ids)
        return list(map(self.assign, client_ids, self._with_views(instruction, client_ids)))

    def _with_views(self, instruction: Instruction, client_ids: Sequence[int]) -> list[Instruction]:
        if type(self).client_view is ComposedStrategy.client_view:
            return [instruction] * len(client_ids)
        views = [self.client_view(instruction.round, client_id) for client_id in client_ids]
        shared = {id(view): replace(instruction, tensors=view, network=None) for view in views}
        return [shared[id(view)] for view in views]

    def draw_from_sampler(
        self, server_round: int, count: int, rng: np.random.Generator
    ) -> list[int]:
        drawn = sorted(
            int(client_id) for client_id in self.sampler.sample(server_round, count, rng)
        )
        if not all(0 <= client_id < self.clients for client_id in drawn):
            raise ValueError(f"the sampler drew {drawn} from {self.clients} clients")
        return drawn

    def cohort_instruction(self, server_round: int) -> Instruction:
        """Return the instruction for every client that starts training in this round."""
        config, terms = dict(self.client_config(server_round)), self.loss_terms
        # A subclass's `client_config` may have changed a setting, under its plain name.
        for key in [key for key in config if key.startswith(SETTINGS)]:
            del config[key]
            if (name := key.removeprefix(SETTINGS)) in config:
                config[key] = config[name]
        if self.mu and f"{SETTINGS}mu" in config:  # A setting named mu has taken that key.
            terms = (*terms, Proximal(self.mu))
        config |= as_config(terms)
        if self.sampler.needs_losses:
            config[LOSS_SQUARE] = True
        return Instruction(server_round, self.weights, self.extras(), config)

    def _settings_as_config(self, server_round: int) -> dict[str, Scalar]:
        """Give each setting under its name, and again under a prefix that no other key has."""
        settings = self.client_settings(server_round)
        plain = {} if settings is None else asdict(settings)
        return plain | {SETTINGS + name: value for name, value in plain.items()}

    def instruct_for_scores(self, server_round: int, model: Tensors) -> list[Instruction]:
        instruction = self.about_global_model(server_round, model)
        if self.briefs_for_scores:
            config = self._settings_as_config(server_round)
            instruction = replace(instruction, extras=self.extras(), config=config)
        if self.clients_have_own_models:
            return self._with_views(instruction, range(self.clients))
        return [instruction] * self.clients

    def combine(self, server_round: int, updates: Iterator[Update], report: RoundReport) -> Tensors:
        kept = self._filtered(self._observed(updates), report)

        def mean(floats: Tensors, largest: Tensors) -> Tensors:
            return self.weighting.average(self._counted(kept, largest), floats)

        return self.weights_from_mean(mean, report)

    def weights_from_mean(
        self, mean_of: Callable[[Tensors, Tensors], Tensors], report: RoundReport
    ) -> Tensors:
        """Compute the next weights by applying the server optimiser to the cohort's average.

        `mean_of(floats, largest)` must return the average of the cohort's float tensors, and write
        the maxima of the cohort's integer buffers into `largest`.
        """
        old = as_vector(self.weights) or pack(self.weights, self.layout)
        changing = self.layout.names(Role.TRAINABLE, Role.BUFFER)
        floats = old.only(old.inexact_names().intersection(changing))
        new = old.map(torch.clone)
        counters = [] if self.weighting.adds_noise else [n for n in changing if n not in floats]
        mean = mean_of(floats, new.only(counters))
        if self.weighting.kept_clients is not None:
            report.kept = sorted(set(self.weighting.kept_clients))
        average = new.only(floats)
        for rounded, exact in pairs(average, mean):
            rounded.copy_(exact)

        # Only trainable tensors are stepped: momentum can push a running variance below zero.
        stepped = self.optimizer.advance(old.only(self.layout.names(Role.TRAINABLE)), average)
        if stepped is not average:
            new = new.map(torch.clone)  # The optimiser may have kept the average.
            copy_into(new, stepped)
        return new

    def steps_without_updates(self) -> bool:
        return self.weighting.adds_noise

    def _observed(self, updates: Iterable[Update]) -> Iterator[Update]:
        for update in updates:
            self.observe(update)
            if self.sampler.needs_losses:
                self.sampler.observe(update)
            yield update

    def _filtered(self, updates: Iterable[Update], report: RoundReport) -> Iterable[Update]:
        if self.filter is None:
            return updates
        kept = sorted(self.filter.select(list(updates)), key=lambda update: update.client_id)
        if not kept:
            raise ValueError("the filter kept no client")
        report.kept = [update.client_id for update in kept]
        self.rewards[report.kept] += 1
        for client_id in report.answered:
            self.sampler.reward(client_id, client_id in report.kept)
        return kept

    def _counted(self, updates: Iterable[Update], largest: Tensors) -> Iterator[Update]:
        """Yield each update once per draw, and put the integer buffers' maxima in `largest`."""
        draws = Counter(self.cohort)
        for position, update in enumerate(updates):
            for most, value in pairs(largest, update.tensors):
                most.copy_(torch.maximum(most, value) if position else value)
            yield from [update] * max(draws[update.client_id], 1)

    # Records and checkpoints

    def client_records(self) -> dict[str, NDArray[Any]]:
        records: dict[str, NDArray[Any]] = {"draws": self.draws}
        if self.filter is not None:
            records["rewards"] = self.rewards
        if (estimates := self.sampler.estimates()) is not None:
            records["estimate"] = estimates
        return records

    def state_dict(self) -> dict[str, Any]:
        parts = {kind: part.state_dict() for kind, part in self._parts().items()}
        return {**super().state_dict(), **parts, "draws": self.draws, "rewards": self.rewards}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.draws, self.rewards = state["draws"], state["rewards"]
        for kind, part in self._parts().items():
            part.load_state_dict(state[kind])

    def _parts(self) -> dict[str, Part]:
        parts = {
            "sampler": self.sampler,
            "filter": self.filter,
            "weighting": self.weighting,
            "optimizer": self.optimizer,
        }
        return {kind: part for kind, part in parts.items() if part is not None}
