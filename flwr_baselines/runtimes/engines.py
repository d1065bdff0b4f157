"""Starting and stopping the simulation engine that a config names."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from clients import StateStore
from flwr_baselines.assembly.clients import ClientFactory
from flwr_baselines.config.schema import RuntimeConfig
from flwr_baselines.runtimes.ray_session import ray_session
from flwr_baselines.runtimes.simulation import LocalPool, Simulation


@contextmanager
def simulate(
    config: RuntimeConfig, factory: ClientFactory, workers: list[torch.device], store: StateStore
) -> Iterator[Simulation]:
    if config.engine == "local":
        yield Simulation(factory, LocalPool(factory), store)
        return
    with ray_session(len(workers)):
        from flwr_baselines.runtimes.ray_pool import RayPool

        with RayPool(factory.recipe, workers, config.threads) as pool:
            yield Simulation(factory, pool, store)
