"""Builds a config's differential privacy, and the ledger that tracks ε.

Example-level privacy needs the settings of DP-SGD. Client-level privacy needs two parts on the
server: a Poisson sampler and a private mean.
"""

import logging
from dataclasses import dataclass

from clients import LocalTraining, Task
from clients.steps.dp_sgd import DpSgd
from clients.transforms.budget import Budget, Exposure
from clients.transforms.flattener import Flattener
from clients.transforms.noise import NoiseSource
from flwr_baselines import registry
from flwr_baselines.assembly.building.network import Network
from flwr_baselines.config import plugins
from flwr_baselines.config.schema import Config
from flwr_baselines.config.updates import PrivacyConfig
from flwr_baselines.datasets.common.dataset import Dataset
from flwr_baselines.errors import KeyProblem
from strategies import AsyncStrategy, ComposedStrategy, TensorStrategy, Uniform
from strategies.connection import PrivateParts
from strategies.parts.samplers import most_draws
from strategies.transforms.dp_fedavg import Adaptation, Poisson, PrivateMean
from strategies.transforms.ledger import ClientLedger, ExampleLedger

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClientPrivacy:
    parts: PrivateParts
    ledger: ClientLedger


def client_privacy_of(
    config: Config, network: Network, noise_source: NoiseSource
) -> ClientPrivacy | None:
    if not (privacy := config.privacy).is_on or privacy.level != "client":
        return None
    cohort, clients, budget = config.clients_per_round, config.partition.clients, _budget(privacy)
    pretended, population = privacy.noise_cohort or cohort, privacy.population or clients
    if pretended < cohort:
        raise KeyProblem("privacy.noise_cohort", f"is less than the {cohort} of clients_per_round")
    if pretended > population:
        raise KeyProblem("privacy.population", f"must be at least the cohort size, {pretended:,}")
    with plugins.blamed_on("privacy.epsilon"):
        multiplier = budget.multiplier([Exposure(pretended / population, config.rounds)])
    adaptation = None
    if privacy.clip_quantile is not None:
        noise = privacy.count_noise or max(pretended / 20, multiplier)
        adaptation = Adaptation(privacy.clip_quantile, privacy.clip_rate, noise)
    with plugins.blamed_on("privacy.count_noise"):
        mean = PrivateMean(
            Flattener.trainable(network.model, network.layout),
            noise_source,
            clip=privacy.clip,
            multiplier=multiplier,
            cohort=cohort,
            noise_cohort=pretended,
            adaptation=adaptation,
        )
    simulated = (pretended, population) != (cohort, clients)
    ledger = ClientLedger(budget, multiplier, pretended / population, mean, simulated)
    return ClientPrivacy(PrivateParts(Poisson(noise_source), mean), ledger)


def dp_sgd_of(config: Config, strategy: TensorStrategy) -> DpSgd | None:
    if not (privacy := config.privacy).is_on or privacy.level != "example":
        return None
    most = _most_rounds(config, strategy) if privacy.epsilon else config.rounds
    return DpSgd(_budget(privacy), privacy.clip, most)


def tell_what_epsilon_covers(config: Config, dataset: Dataset, task: Task) -> None:
    """Warns if the unit that DP-SGD protects is not one row of the user's file."""
    if task.targets == "token":
        _log.warning(
            "ε covers one window of %d tokens, not one row of the file: a row may span several "
            "windows, and shifts those after it.",
            dataset.arrays["x_train"].shape[1],
        )
    elif "lot" not in dataset.arrays and config.data.name in registry.NEED_A_ROOT:
        _log.warning(
            "ε covers one example of a client's training share, not one row of the file: without "
            "a row, the shares would be drawn anew. With data.owner, or at sites, it covers a row."
        )


def example_ledger(dp_sgd: DpSgd, settings: LocalTraining) -> ExampleLedger:
    with plugins.blamed_on("privacy.epsilon"):
        dp_sgd.budget.multiplier([Exposure(1, 1)])
    return ExampleLedger(dp_sgd, settings)


def _budget(config: PrivacyConfig) -> Budget:
    return Budget(**config.model_dump(include=set(Budget.__dataclass_fields__)))


def _most_rounds(config: Config, strategy: TensorStrategy) -> int:
    """Returns the largest number of rounds that any one client can take part in.

    Uniformly sampled cohorts follow from the seed, so they can be counted. Under any other sampler
    a client may join every round.
    """
    ordinary = isinstance(strategy, ComposedStrategy) and type(strategy.sampler) is Uniform
    timed = config.system.is_on or isinstance(strategy, AsyncStrategy)
    if timed or not ordinary or type(strategy).plan is not ComposedStrategy.plan:
        return config.rounds
    return most_draws(strategy.clients, strategy.clients_per_round, strategy.seed, config.rounds)
