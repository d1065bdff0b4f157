"""Manages a run's Ray connection and workers, which a sweep reuses from one run to the next.

A new worker spends several seconds importing torch, which is longer than many runs take.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from flwr_baselines.runtimes.ray_session import joined_cluster, private_ray


@dataclass(frozen=True)
class Placement:
    """Where a run wants its workers. Runs with equal placements can reuse the same workers."""

    address: str | None
    """The cluster's address, or None for a private Ray on this machine."""
    devices: tuple[torch.device, ...]
    """The device of each worker."""
    threads: int
    cluster_gpus: int


@dataclass
class Team:
    devices: tuple[torch.device, ...]
    options: list[dict[str, Any]]
    """The Ray actor options for each worker."""
    actors: dict[int, Any] = field(default_factory=dict)
    """The workers that are running, by their place in `devices`."""

    def dismiss(self) -> None:
        """End the workers' processes. The next run starts new ones."""
        import ray

        while self.actors:
            ray.kill(self.actors.popitem()[1])


class _Keeper:
    """Holds one connection to Ray and one team, until a run asks for another."""

    def __init__(self) -> None:
        self._connection, self._staff = ExitStack(), ExitStack()
        self._is_connected = False
        self._address: str | None = None
        self._held: tuple[Placement, Team] | None = None

    def connect(self, address: str | None, cpus: int) -> None:
        if self._is_connected and address == self._address:
            return
        self.close()
        self._connection.enter_context(joined_cluster(address) if address else private_ray(cpus))
        self._is_connected, self._address = True, address

    def team(self, placement: Placement) -> Team:
        self.connect(placement.address, len(placement.devices))
        if self._held is None or self._held[0] != placement:
            self._let_the_team_go()
            team = Team(placement.devices, self._staff.enter_context(_reserved(placement)))
            self._staff.callback(team.dismiss)
            self._held = placement, team
        return self._held[1]

    def close(self) -> None:
        with self._connection:
            self._is_connected = False
            self._let_the_team_go()

    def _let_the_team_go(self) -> None:
        self._held = None
        self._staff.close()


_keeper: ContextVar[_Keeper | None] = ContextVar("keeper", default=None)


@contextmanager
def keeping_workers() -> Iterator[_Keeper]:
    """Within this context, each run passes its Ray connection and workers on to the next run."""
    if (outer := _keeper.get()) is not None:
        yield outer
        return
    with closing(_Keeper()) as keeper:
        token = _keeper.set(keeper)
        try:
            yield keeper
        finally:
            _keeper.reset(token)


@contextmanager
def team_for(placement: Placement) -> Iterator[Team]:
    with keeping_workers() as keeper:
        yield keeper.team(placement)


def cluster_resources(address: str) -> dict[str, float]:
    with keeping_workers() as keeper:
        keeper.connect(address, cpus=0)
        import ray

        resources: dict[str, float] = ray.cluster_resources()
        return resources


def _reserved(placement: Placement) -> Any:
    from flwr_baselines.runtimes import ray_placement  # Ray is imported only once it is needed.

    if placement.address is None:
        return ray_placement.on_this_machine(list(placement.devices))
    workers = len(placement.devices)
    return ray_placement.on_cluster(workers, placement.cluster_gpus, placement.threads)
