"""Defines `Backend`, which decides where clients run, and the backend for simulations."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch

from clients import StateStore
from flwr_baselines.assembly.building.method import import_paths
from flwr_baselines.assembly.experiment import Experiment, assemble
from flwr_baselines.config.schema import Config
from flwr_baselines.errors import KeyProblem
from flwr_baselines.host.resources import usable_cores
from flwr_baselines.runtimes import hardware
from flwr_baselines.runtimes.base import Runtime
from flwr_baselines.runtimes.ray_teams import Placement, cluster_resources, team_for
from flwr_baselines.runtimes.simulation import LocalPool, Simulation
from flwr_baselines.storage.folder import RunFolder
from partitions import Partition

_log = logging.getLogger(__name__)


class Backend(ABC):
    where: str
    """Where the clients run, as the end of the sentence "10 of 100 clients a round ..."."""
    checkpoint_every: int | None

    def assemble(
        self, config: Config, device: torch.device, stored: Partition | None
    ) -> Experiment:
        return assemble(config, device, stored)

    def sites_rules(self) -> int | None:
        """Returns the version of the data-reading rules that a stored run's sites agreed on."""
        return None

    def store(self, folder: RunFolder) -> StateStore | None:
        """Returns the store of the clients' states, or None if they are not kept with the run."""
        return None

    @abstractmethod
    def connect(self, experiment: Experiment, folder: RunFolder) -> AbstractContextManager[Runtime]:
        """Returns a context that provides the runtime while the run needs its clients."""


class Simulated(Backend):
    def __init__(self, config: Config) -> None:
        if config.deployment.arrival == "real":
            _log.warning("deployment.arrival is for a server; a simulation has only its own order.")
        self._config, self._cohort = config.runtime, config.clients_per_round
        runtime, self.checkpoint_every = config.runtime, config.checkpoint.every
        self._workers = hardware.choose_devices(runtime.device)
        self._on_ray, self._cluster_gpus = hardware.uses_ray(runtime), 0
        self.where = f"in this process ({self._workers[0]})"
        if runtime.address is not None:
            self.where = f"on the Ray cluster at {runtime.address}"
            self._workers = self._place_on_cluster(runtime.address)
        elif self._on_ray:
            cores = usable_cores()
            self._workers = hardware.place_workers(runtime, self._workers, self._cohort, cores)
            count, devices = len(self._workers), ", ".join(dict.fromkeys(map(str, self._workers)))
            self.where = f"on {count} Ray worker{'s' * (count > 1)} ({devices})"

    def assemble(
        self, config: Config, device: torch.device, stored: Partition | None
    ) -> Experiment:
        return assemble(config, device, stored, simulated=True)

    def store(self, folder: RunFolder) -> StateStore:
        return StateStore(folder.client_states)

    @contextmanager
    def connect(self, experiment: Experiment, folder: RunFolder) -> Iterator[Runtime]:
        engine, data, config = experiment.engine, experiment.data, self._config
        simulation = partial(Simulation, engine, data, experiment.server.uplink)
        if not self._on_ray:
            yield simulation(LocalPool(engine, data), self.store(folder))
            return
        placement = Placement(
            config.address, tuple(self._workers), config.threads, self._cluster_gpus
        )
        with team_for(placement) as team:
            from flwr_baselines.runtimes.ray_pool import RayPool, surroundings

            named, on_cluster = (
                import_paths(experiment.settled, with_data=False),
                bool(config.address),
            )
            home = surroundings(experiment.user_code, named, config.threads, on_cluster)
            with RayPool(experiment.client_spec, engine.factory.changing_bytes, team, home) as pool:
                yield simulation(pool, self.store(folder))

    def _place_on_cluster(self, address: str) -> list[torch.device]:
        resources = cluster_resources(address)
        cores, gpus = (int(resources.get(kind, 0)) for kind in ("CPU", "GPU"))
        devices = self._workers[:1]
        if devices[0].type == "cuda":
            devices = [torch.device("cuda", 0)] * gpus  # Ray shows a worker only its own GPU.
            self._cluster_gpus = gpus
        if not devices or cores < self._config.threads:
            raise KeyProblem(
                "runtime.address",
                f"the cluster has {cores} CPUs and {gpus} GPUs, too few for a worker on "
                f"{self._workers[0].type} with {self._config.threads} threads",
            )
        return hardware.place_workers(self._config, devices, self._cohort, cores)
