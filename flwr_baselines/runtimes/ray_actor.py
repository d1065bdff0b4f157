"""The Ray actor around a `Worker`.

This module imports no other part of the project at the top: Ray puts the working directory
first on a worker's path, where a user's `strategies.py` would shadow ours.
"""

import os
import sys
from dataclasses import dataclass
from typing import Any

import ray.cloudpickle


@dataclass(frozen=True)
class Surroundings:
    """What a worker takes over from the server's process."""

    path: list[str]
    home: str | None
    threads: int


class Actor:
    def start(
        self, surroundings: Surroundings, device_name: str, packed: bytes, arrays: Any
    ) -> None:
        sys.path[:] = [*surroundings.path, *(p for p in sys.path if p not in surroundings.path)]
        if surroundings.home is not None:
            os.environ["HOME"] = surroundings.home

        import torch

        from flwr_baselines.assembly.clients import ClientFactory
        from flwr_baselines.runtimes import hardware, wire
        from flwr_baselines.runtimes.worker import Worker

        self._device = torch.device(device_name)
        hardware.compute_alike(surroundings.threads, self._device)
        recipe = wire.attach_data(ray.cloudpickle.loads(packed), arrays)
        self._worker = Worker(ClientFactory(recipe, self._device))
        self._token: int | None = None

    def run(self, method: str, token: int, shared: Any, own: Any) -> Any:
        """Jobs with one token share `shared`, which then goes onto the device once."""
        from flwr_baselines.runtimes import wire

        if token != self._token:
            self._token, self._shared = token, wire.unpack(shared, self._device)
        return wire.pack(getattr(self._worker, method)(self._shared, wire.unpack(own)))
