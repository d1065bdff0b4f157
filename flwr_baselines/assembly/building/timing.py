"""Builds a config's simulated devices (speed and bandwidth) and the schedule of its rounds."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clients.protocol import generator
from clients.settings import LocalTraining
from clients.transforms.codec import nbytes
from clients.transforms.uplink import Uplink
from flwr_baselines.config import plugins
from flwr_baselines.config.schema import Config
from flwr_baselines.config.system import Rates
from flwr_baselines.host import extras
from strategies import AsyncStrategy, TensorStrategy
from strategies.timing.devices import Devices
from strategies.timing.flights import Flights
from strategies.timing.schedule import Schedule, Synchronous, upload_bytes

_MEDIANS = {"speed": 100.0, "up": 1e6, "down": 1e6}


def build_schedule(
    config: Config, strategy: TensorStrategy, settings: LocalTraining, uplink: Uplink | None
) -> Schedule:
    if isinstance(strategy, AsyncStrategy):
        return Flights(strategy, _devices(config, strategy, settings, uplink))
    if not config.system.is_on:
        return Schedule(strategy)
    devices = _devices(config, strategy, settings, uplink)
    return Synchronous(strategy, devices, config.system.over_select)


def _devices(
    config: Config, strategy: TensorStrategy, settings: LocalTraining, uplink: Uplink | None
) -> Devices:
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
    update = upload_bytes(strategy)
    if uplink is not None and (codec := uplink.codec) is not None:
        update += codec.nbytes - codec.flattener.nbytes
    return Devices(
        seed=config.seed,
        settings=settings,
        bytes_up=update + nbytes(strategy.expected_extras()),
        cost=np.resize([each.cost for each in strategy.client_networks] or [1.0], clients),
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
        # A client with a slow upload also has a slow download.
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
