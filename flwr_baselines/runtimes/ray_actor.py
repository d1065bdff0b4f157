"""The Ray actor around a `Worker`.

This module imports no other part of the project at the top: Ray puts the working directory
first on a worker's path, where a user's `strategies.py` would shadow ours.
"""

import gc
import os
import sys
from dataclasses import dataclass
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_loader
from typing import Any

import ray.cloudpickle


@dataclass(frozen=True)
class Surroundings:
    """What a worker takes over from the server's process."""

    path: list[str]
    environment: dict[str, str | None]
    """None for a variable that is not set."""
    threads: int
    same_machine: bool
    sources: dict[str, tuple[str, bytes]]
    """The user's modules, each with its path, as they were when the run began."""
    from_main: bytes
    """What the config names in the server's script or notebook, pickled by value."""
    given: bytes
    """The objects that were given in place of names, also pickled by value."""


class _SentModules(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    """Imports the user's modules from memory, so that a node needs no copy of them."""

    def __init__(self, sources: dict[str, tuple[str, bytes]]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self._sources:
            return spec_from_loader(name, self)
        if any(module.startswith(f"{name}.") for module in self._sources):
            return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        return None

    def get_filename(self, name: str) -> str:
        return self._sources[name][0]

    def get_data(self, path: str) -> bytes:
        return dict(self._sources.values())[path]


class Actor:
    def start(
        self, device_name: str, surroundings: Surroundings, packed: bytes, arrays: Any
    ) -> None:
        sys.path[:] = [*surroundings.path, *(p for p in sys.path if p not in surroundings.path)]
        self._modules = _SentModules(surroundings.sources)
        sys.meta_path.insert(0, self._modules)
        for name, value in surroundings.environment.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})

        import torch

        from flwr_baselines.config import objects
        from flwr_baselines.runtimes import hardware, wire
        from flwr_baselines.runtimes.worker import Worker

        self._device = torch.device(device_name)
        hardware.compute_alike(surroundings.threads, self._device)
        vars(sys.modules["__main__"]).update(ray.cloudpickle.loads(surroundings.from_main))
        objects.adopt(surroundings.given)
        spec = wire.attach_data(ray.cloudpickle.loads(packed), arrays)
        self._worker = Worker.from_spec(spec, self._device)
        self._token: int | None = None
        self._frozen: dict[Any, Any] = {}
        # A full garbage collection would scan every object that the imports created, which takes as
        # long as a small round.
        gc.freeze()

    def finish(self) -> None:
        """Let go of all that belongs to this run. `start` may then begin another."""
        import torch

        sys.meta_path.remove(self._modules)
        self._worker.close()
        vars(self).clear()
        if "torch._dynamo" in sys.modules:  # Dynamo limits recompilations of a function.
            torch.compiler.reset()
        gc.unfreeze()
        gc.collect()
        torch.cuda.empty_cache()

    def run(
        self, method: str, token: int, shared: Any, frozen: list[Any], own: Any, strict: bool
    ) -> Any:
        """Runs one job. Jobs with the same token reuse `shared`, moved to the device only once.

        `strict` is whether the server still insists on deterministic kernels.
        """
        import torch

        from clients.vector import Frozen
        from flwr_baselines.runtimes import wire

        if not strict and torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(False)
        if frozen and frozen[0] not in self._frozen:
            fetched = wire.unpack(ray.get(frozen[0]), self._device)
            self._frozen = {frozen[0]: Frozen(fetched, fetched.parts)}
        held = self._frozen[frozen[0]] if frozen else None
        if token != self._token:
            self._token, self._shared = token, wire.unpack(shared, self._device, held)
        return wire.pack(self._worker.do(method, self._shared, wire.unpack(own, frozen=held)))
