"""The devices and the schedule of a config."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.protocol import generator
from clients.transforms.codec import nbytes
from clients.vector import changing
from flwr_baselines.assembly.building.clients import ClientFactory
from flwr_baselines.assembly.building.flower_client import FlowerClientAdapter
from flwr_baselines.config import plugins
from flwr_baselines.config.schema import Config
from flwr_baselines.config.system import Rates
from flwr_baselines.errors import KeyProblem
from flwr_baselines.host import extras
from strategies import AsyncStrategy, ComposedStrategy, TensorStrategy
from strategies.timing.devices import Devices
from strategies.timing.flights import Flights
from strategies.timing.schedule import Schedule, Synchronous

_MEDIANS = {"speed": 100.0, "up": 1e6, "down": 1e6}


def build_schedule(config: Config, strategy: TensorStrategy, factory: ClientFactory) -> Schedule:
    _require_combinable(config, strategy, factory)
    if isinstance(strategy, AsyncStrategy):
        return Flights(strategy, _devices(config, strategy, factory))
    if not config.system.is_on:
        return Schedule(strategy)
    return Synchronous(strategy, _devices(config, strategy, factory), config.system.over_select)


def _require_combinable(config: Config, strategy: TensorStrategy, factory: ClientFactory) -> None:
    name, system, privacy = config.strategy.name, config.system, config.privacy
    composed = strategy if isinstance(strategy, ComposedStrategy) else None
    is_async, draws_more = isinstance(strategy, AsyncStrategy), system.over_select > 1
    if privacy.is_on and privacy.level == "client" and (is_async or draws_more):
        problem = "takes the first to arrive, and the accountant assumes a coin for each client"
        key = "strategy" if is_async else "system.over_select"
        raise KeyProblem(key, f"it {problem}; privacy.level example does not")
    if draws_more and (is_async or composed is None):
        how = "takes the first to arrive anyway" if is_async else "draws its own cohort"
        raise KeyProblem("system.over_select", f"{name} {how}; remove this key")
    if is_async and config.compression.down != "none":
        problem = f"it sends the steps up to the newest model, and {name}'s clients get older ones"
        raise KeyProblem("compression.down", problem)
    if system.is_on and factory.client_class.holds_all_data:
        raise KeyProblem("system", "this method has one client only, which holds everyone's data")
    if config.deployment.arrival == "real" and (system.is_on or not is_async):
        problem = (
            "has real times, so no system section" if is_async else "is for fedbuff or fedasync"
        )
        raise KeyProblem("deployment.arrival", f"real {problem}")
    if composed is not None and composed.sampler._reads_losses:
        if privacy.is_on:
            problem = "it draws by the clients' losses, which the ε of privacy would not cover"
            raise KeyProblem("strategy.sampler", problem)
        if factory.client_class is FlowerClientAdapter:
            raise KeyProblem("strategy.sampler", "it needs losses that a client of Flower's lacks")


def _devices(config: Config, strategy: TensorStrategy, factory: ClientFactory) -> Devices:
    system, clients = config.system, strategy.clients
    both = system.bandwidth
    ways = both if isinstance(both, dict) and "name" not in both else {"up": both, "down": both}
    rates = {}
    for kind, given in {
        "speed": system.speed,
        "up": ways.get("up"),
        "down": ways.get("down"),
    }.items():
        with plugins.blamed_on("system.speed" if kind == "speed" else "system.bandwidth"):
            rates[kind] = _rates(given, kind, clients, config.seed)
    update = nbytes(changing(strategy.weights))
    if factory.uplink is not None and (codec := factory.uplink.codec) is not None:
        update += codec.nbytes - codec.flattener.nbytes
    return Devices(
        seed=config.seed,
        settings=factory.settings,
        bytes_up=update + nbytes(strategy.expected_extras()),
        dropout=system.dropout,
        availability=system.availability,
        deadline=system.deadline or math.inf,
        **rates,
    )


def _rates(given: Rates | None, kind: str, clients: int, seed: int) -> NDArray[np.float64]:
    if given is None or isinstance(given, float):
        return np.full(clients, given or math.inf)
    keys: dict[str, Any] = {"name": "csv", "file": given} if isinstance(given, str) else given
    if keys["name"] == "constant":
        return np.full(clients, keys.get("value", _MEDIANS[kind]))
    if keys["name"] == "lognormal":
        # A client that is slow one way is slow the other.
        normal = generator(seed, "speed" if kind == "speed" else "bandwidth").normal(size=clients)
        found: NDArray[np.float64] = np.exp(keys.get("sigma", 1.0) * normal)
        return float(keys.get("median", _MEDIANS[kind])) * found
    if not (path := Path(keys["file"]).expanduser()).is_file():
        raise ValueError(
            f"expected a number, constant, lognormal or a file, but there is no {path}"
        )
    extras.require("pyarrow", "system")
    from flwr_baselines.datasets.tables.devices import read_devices

    either_way = None if kind == "speed" or "column" in keys else "bandwidth"
    measured = read_devices(path, keys.get("column", kind), either_way)
    if len(measured) == clients:
        return measured
    return measured[generator(seed, "devices").integers(len(measured), size=clients)]
