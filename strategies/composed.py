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
    """Each part is a name or an object."""

    briefs_for_scores: ClassVar[bool] = False
    """Whether `extras` and `client_settings` also go to a client whose own model is scored."""
    _to_draw: int | None = None
    """Under over-selection."""
    loss_terms: tuple[Term, ...] = ()
    """What `add_term` has added."""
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
        self.rewards = np.zeros(self.clients, np.int64)
        if self.sampler.needs_rewards and self.filter is None:
            conflict = conflict_of(Trait.NEEDS_REWARDS, Trait.NO_FILTER)
            raise ValueError(conflict.explain("a bandit sampler", "this strategy"))
        if self.sampler.draws_by_size and self.weighting.weighs_by_size:
            conflict = conflict_of(Trait.DRAWS_BY_SIZE, Trait.WEIGHS_BY_SIZE)
            raise ValueError(conflict.explain("the sampler", "the weighting"))
        if self.clients_per_round < (least := self.weighting.smallest_cohort):
            raise ValueError(f"this weighting needs a clients_per_round of at least {least}")
        if self.clients_per_round > (most := self.sampler.largest_cohort or self.clients):
            raise ValueError(f"this sampler draws at most {most}, less than clients_per_round")
        for term in terms:
            self.add_term(term)

    def add_term(self, term: Term) -> None:
        """To the clients' objective."""
        if type(term) in map(type, self.loss_terms) or (isinstance(term, Proximal) and self.mu):
            raise ValueError(f"it has the term {term.name or type(term).__name__} already")
        self.loss_terms = (*self.loss_terms, term)

    # Hooks

    def extras(self) -> Tensors:
        """Further tensors for the cohort."""
        return {}

    def client_config(self, server_round: int) -> dict[str, Scalar]:
        """Plain values for the cohort. They reach its clients as `ctx.config`."""
        return {"mu": self.mu} | self._settings_as_config(server_round)

    def client_settings(self, server_round: int) -> Any:
        """The same, typed: a dataclass, which a client reads by `ctx.config_as`."""

    def client_view(self, server_round: int, client_id: int) -> Tensors:
        """The model that this client is sent. By default it is the whole global model.

        Override `combine` or `observe` to map the client's update back. The view is also the
        client's own model when it is scored, so this method must not change the strategy.
        Clients that are given the same object share one message.
        """
        return self.weights

    def choose_views(self, server_round: int, client_ids: list[int]) -> None:
        """Called once a round's cohort is drawn, before `client_view`. It may poll the clients."""

    def observe(self, update: Update) -> None:
        """Sees each sound update once, whether or not the filter keeps it."""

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
        """What every client that starts in this round gets."""
        config, terms = dict(self.client_config(server_round)), self.loss_terms
        # A subclass's `client_config` may have changed a setting, under its plain name.
        for key in [key for key in config if key.startswith(SETTINGS)]:
            del config[key]
            if (name := key.removeprefix(SETTINGS)) in config:
                config[key] = config[name]
        if self.mu and f"{SETTINGS}mu" in config:  # The plain name is taken by a setting.
            terms = (*terms, Proximal(self.mu))
        config |= as_config(terms)
        if self.sampler.needs_losses:
            config[LOSS_SQUARE] = True
        return Instruction(server_round, self.weights, self.extras(), config)

    def _settings_as_config(self, server_round: int) -> dict[str, Scalar]:
        """Each field under its plain name, and in a namespace where no other key can meet it."""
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
        """The next weights. `mean_of(floats, largest)` averages the cohort's float tensors, and
        writes the maxima of its integer buffers into `largest`."""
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
        """Each update as often as it was drawn, noting the maxima of the integer buffers."""
        draws = Counter(self.cohort)
        for position, update in enumerate(updates):
            for most, value in pairs(largest, update.tensors):
                most.copy_(torch.maximum(most, value) if position else value)
            yield from [update] * max(draws[update.client_id], 1)

    # What lasts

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
