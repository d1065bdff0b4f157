"""Builds the server around a strategy: its schedule, transforms, compression and secure sum."""

import math
from dataclasses import replace

from clients.transforms.fixed_point import FixedPoint
from clients.transforms.flattener import Flattener
from clients.transforms.noise import NoiseSource
from flwr_baselines.assembly.building.clients import ClientMaker
from flwr_baselines.assembly.building.timing import build_schedule
from flwr_baselines.assembly.building.transforms import build_codec
from flwr_baselines.config.schema import Config
from flwr_baselines.errors import KeyProblem
from strategies import TensorStrategy
from strategies.server import Server
from strategies.transforms.downlink import CompressedDownlink, Downlink
from strategies.transforms.ledger import Ledger
from strategies.transforms.secure_sum import FEWEST

_MOST_ROUNDS_SKIPPED = 0.01


def build_server(
    config: Config,
    strategy: TensorStrategy,
    maker: ClientMaker,
    ledger: Ledger,
    noise_source: NoiseSource,
) -> Server:
    flattener = Flattener.trainable(maker.network.model, maker.network.layout)
    codec = build_codec(config.compression, "down", flattener)
    downlink = Downlink() if codec is None else CompressedDownlink(codec)
    schedule = build_schedule(config, strategy, maker.settings, maker.uplink)
    server = Server(strategy, schedule, maker.uplink, downlink, ledger, noise_source)
    if not config.secure_aggregation:
        return server
    _require_enough_for_a_sum(config)
    fixed_point = FixedPoint(maker.network.model, maker.network.layout, config.seed)
    return replace(server, fixed_point=fixed_point)


def _require_enough_for_a_sum(config: Config) -> None:
    cohort, clients = config.clients_per_round, config.partition.clients
    if cohort < FEWEST:
        problem = f"a secure sum needs at least {FEWEST} clients, or it would give them away"
        raise KeyProblem("clients_per_round", problem)
    if config.privacy.is_on and config.privacy.level == "client":
        rate = cohort / clients
        chance = sum(
            math.comb(clients, k) * rate**k * (1 - rate) ** (clients - k) for k in range(FEWEST)
        )
        if chance > _MOST_ROUNDS_SKIPPED:
            raise KeyProblem(
                "clients_per_round",
                f"privacy draws each client with the chance {rate:.2g}, so {chance:.0%} of the "
                f"cohorts would have fewer than the {FEWEST} that a secure sum needs; raise it",
            )
