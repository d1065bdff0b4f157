"""The privacy of a config, and the refusal of all that its ε would not cover."""

from contextlib import suppress
from typing import NoReturn

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from clients import Client, Role
from clients.batch import for_each
from clients.engine.plain import declares
from clients.outputs import logits_of
from clients.steps.dp_sgd import DpSgd
from clients.steps.weight_loader import WeightLoader
from clients.transforms.budget import Budget, Exposure
from clients.transforms.noise import NoiseSource
from clients.vector import bytes_of
from clients.weights import read_tensors
from flwr_baselines.assembly.building.clients import ClientFactory
from flwr_baselines.assembly.building.examples import sample_batch
from flwr_baselines.assembly.building.transforms import flattener_for
from flwr_baselines.config import plugins
from flwr_baselines.config.schema import Config
from flwr_baselines.config.updates import PrivacyConfig
from flwr_baselines.errors import KeyProblem
from strategies import (
    AsyncStrategy,
    ComposedStrategy,
    Equal,
    Samples,
    TensorStrategy,
    Uniform,
    Weighted,
)
from strategies.parts.samplers import most_draws
from strategies.transforms.dp_fedavg import Adaptation, Poisson, PrivateMean
from strategies.transforms.ledger import ClientLedger, ExampleLedger, Ledger

_SEE_UPDATES = ("aggregate", "combine", "observe", "find_fault", "end_of_round", "plan")
_SEE_EXAMPLES = (
    *("run_round", "fit", "train", "before_training", "after_training"),
    *("fill_gradients", "adjust_gradients"),
)


def dp_sgd_of(config: Config, strategy: TensorStrategy) -> DpSgd | None:
    if not (privacy := config.privacy).is_on or privacy.level != "example":
        return None
    most = _most_rounds(config, strategy) if privacy.epsilon else config.rounds
    return DpSgd(_budget(privacy), privacy.clip, most)


def make_private(
    config: Config, strategy: TensorStrategy, factory: ClientFactory, noise_source: NoiseSource
) -> Ledger | None:
    """At the client's level, this gives the strategy another sampler and another weighting."""
    if not (privacy := config.privacy).is_on:
        return None
    flattener = flattener_for("privacy", factory.model, factory.layout)
    if strategy.polls or (isinstance(strategy, ComposedStrategy) and strategy.sampler.polls):
        problem = "it asks the clients about their data, which the ε of privacy would not cover"
        raise KeyProblem("strategy", problem)
    if factory.spec.dp_sgd is not None:
        _require_private_steps(factory)
        ledger = ExampleLedger(factory.spec.dp_sgd, factory.settings)
        with plugins.blamed_on("privacy.epsilon"):
            ledger.budget.multiplier([Exposure(1, 1)])
        return ledger
    strategy = _as_private_mean_allows(config, strategy, factory)
    cohort, budget = config.clients_per_round, _budget(privacy)
    pretended, population = privacy.noise_cohort or cohort, privacy.population or strategy.clients
    if pretended < cohort:
        raise KeyProblem("privacy.noise_cohort", f"is less than the {cohort} of clients_per_round")
    if pretended > population:
        raise KeyProblem("privacy.population", f"must hold the cohort of {pretended:,}; raise it")
    with plugins.blamed_on("privacy.epsilon"):
        multiplier = budget.multiplier([Exposure(pretended / population, config.rounds)])
    adaptation = None
    if privacy.clip_quantile is not None:
        noise = privacy.count_noise or max(pretended / 20, multiplier)
        adaptation = Adaptation(privacy.clip_quantile, privacy.clip_rate, noise)
    with plugins.blamed_on("privacy.count_noise"):
        mean = PrivateMean(
            flattener,
            noise_source,
            clip=privacy.clip,
            multiplier=multiplier,
            cohort=cohort,
            noise_cohort=pretended,
            adaptation=adaptation,
        )
    strategy.sampler, strategy.weighting = Poisson(noise_source), mean
    simulated = (pretended, population) != (cohort, strategy.clients)
    return ClientLedger(budget, multiplier, pretended / population, mean, simulated)


def _budget(config: PrivacyConfig) -> Budget:
    return Budget(**config.model_dump(include=set(Budget.__dataclass_fields__)))


def _most_rounds(config: Config, strategy: TensorStrategy) -> int:
    """Uniform cohorts follow from the seed. Under any other sampler a client may join them all."""
    ordinary = isinstance(strategy, ComposedStrategy) and type(strategy.sampler) is Uniform
    timed = config.system.is_on or isinstance(strategy, AsyncStrategy)
    if timed or not ordinary or type(strategy).plan is not ComposedStrategy.plan:
        return config.rounds
    return most_draws(strategy.clients, strategy.clients_per_round, strategy.seed, config.rounds)


def _as_private_mean_allows(
    config: Config, strategy: TensorStrategy, factory: ClientFactory
) -> ComposedStrategy:
    name, stated = config.strategy.name, config.strategy.options

    def refuse(key: str, problem: str) -> NoReturn:
        raise KeyProblem(key, f"{problem}, which the ε of privacy.level client would not cover")

    if not isinstance(strategy, ComposedStrategy):
        refuse("strategy", f"{name} draws and averages in its own way")
    if strategy.filter is not None:
        refuse("strategy.filter", "a filter lets one client's update decide on another's")
    if strategy.expected_extras():
        refuse("strategy", f"{name}'s clients send extras beside the clipped update")
    if type(strategy.sampler) not in ((Uniform,) if "sampler" in stated else (Uniform, Weighted)):
        refuse("strategy.sampler", "this sampler gives some clients a higher chance than others")
    weighting = type(strategy.weighting)
    if weighting not in ((Equal,) if "weighting" in stated else (Equal, Samples)):
        by_size = weighting.weighs_by_size
        how = "lets a large client count for more" if by_size else "is no sum of clipped updates"
        refuse("strategy.weighting", f"this weighting {how}")
    for hook in _SEE_UPDATES:
        if getattr(type(strategy), hook) is not getattr(ComposedStrategy, hook):
            refuse("strategy", f"{name} sees the cohort without noise, in its `{hook}`")
    if (uplink := factory.uplink) and uplink.attack and uplink.attack.colludes:
        refuse("attack.name", "these attackers pass on what other clients have sent")
    if noted := _changed_by_a_forward_pass(factory, Role.BUFFER):
        advice = "take model.norm group, or keep it out by model.local or model.freeze"
        raise KeyProblem(
            "model", f"{noted} is a statistic of a client's data, and would have no noise; {advice}"
        )
    return strategy


def _require_private_steps(factory: ClientFactory) -> None:
    kind = factory.client_class

    def refuse(key: str, problem: str) -> NoReturn:
        raise KeyProblem(key, f"{problem}, which the ε of privacy.level example would not cover")

    if kind.holds_all_data:
        refuse("strategy", "this method cuts its rounds from everyone's examples")
    for hook in _SEE_EXAMPLES:
        owner = next(base for base in kind.__mro__ if hook in vars(base))
        if owner is not Client and not declares(owner, "reads_data_in_loss_only"):
            refuse("client.name", f"{owner.__name__} may read its examples in `{hook}`")
    for term in (term for term in factory.spec.terms if not term.per_example):
        refuse("strategy", f"{term.name or type(term).__name__} lets examples bear on each other")
    if factory.settings.wsm:
        refuse("client.wsm", "this loss takes in a client's exact class counts")
    WeightLoader(factory.model, factory.layout).enter_training_mode()
    for name, layer in factory.model.named_modules():
        if isinstance(layer, _BatchNorm) and layer.training:
            refuse("model", f"the batch norm {name} mixes examples (model.norm group does not)")
    if noted := _changed_by_a_forward_pass(factory, *Role):
        refuse("model", f"a forward pass changes {noted} without noise")


@torch.no_grad()
def _changed_by_a_forward_pass(factory: ClientFactory, *roles: Role) -> str | None:
    if not (names := factory.layout.names(*roles)):
        return None
    spec, model = factory.spec, factory.engine.factory.new_model()
    WeightLoader(model, factory.layout).enter_training_mode()
    before, sample = read_tensors(model, names), sample_batch(spec.dataset, spec.model.traits)
    with suppress(Exception):  # A user's client may call it otherwise. No buffer is sent anyway.
        logits_of(model, for_each(sample.inputs, torch.Tensor.to, factory.device))
    after = model.state_dict()
    return next((name for name in names if bytes_of(before[name]) != bytes_of(after[name])), None)
