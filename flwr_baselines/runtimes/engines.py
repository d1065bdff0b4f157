"""Where a run's clients are: the interface, and the two simulation engines."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from clients import StateStore
from flwr_baselines.assembly.experiment import Experiment, assemble, building
from flwr_baselines.config.schema import Config
from flwr_baselines.runtimes import hardware
from flwr_baselines.runtimes.base import Runtime
from flwr_baselines.runtimes.ray_session import ray_session
from flwr_baselines.runtimes.simulation import LocalPool, Simulation
from flwr_baselines.storage.folder import RunFolder
from partitions import Partition


class Venue(ABC):
    where: str
    """Ends the sentence "10 of 100 clients a round ..."."""

    def assemble(
        self, config: Config, device: torch.device, stored: Partition | None
    ) -> Experiment:
        return assemble(config, device, stored)

    def store(self, folder: RunFolder) -> StateStore | None:
        """Where the clients' states are, if they are kept with the run."""
        return None

    @abstractmethod
    def connect(self, experiment: Experiment, folder: RunFolder) -> AbstractContextManager[Runtime]:
        """The runtime, for as long as the run needs its clients."""


class Simulated(Venue):
    def __init__(self, config: Config) -> None:
        self._config = runtime = config.runtime
        self._workers = hardware.choose_devices(runtime.device)
        self.where = f"in this process ({self._workers[0]})"
        if runtime.engine == "ray":
            with building(config):
                self._workers = hardware.place_workers(
                    runtime, self._workers, config.clients_per_round, hardware.usable_cores()
                )
            count, devices = len(self._workers), ", ".join(dict.fromkeys(map(str, self._workers)))
            self.where = f"on {count} Ray worker{'s' * (count > 1)} ({devices})"

    def store(self, folder: RunFolder) -> StateStore:
        return StateStore(folder.client_states)

    @contextmanager
    def connect(self, experiment: Experiment, folder: RunFolder) -> Iterator[Runtime]:
        factory = experiment.factory
        if self._config.engine == "local":
            yield Simulation(factory, LocalPool(factory), self.store(folder))
            return
        with ray_session(len(self._workers)):
            from flwr_baselines.runtimes.ray_pool import RayPool

            with RayPool(factory.recipe, self._workers, self._config.threads) as pool:
                yield Simulation(factory, pool, self.store(folder))
