"""Long-lived Ray actors that take jobs as they come free, and are replaced when they die."""

import itertools
import logging
import os
import sys
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import Any, Self

import ray
import ray.cloudpickle
import torch
from ray import exceptions

from flwr_baselines.assembly.clients import ClientRecipe
from flwr_baselines.errors import RunError
from flwr_baselines.runtimes import wire
from flwr_baselines.runtimes.ray_actor import Actor, Surroundings
from flwr_baselines.runtimes.worker import Job

_log = logging.getLogger(__name__)

_LOST = (exceptions.RayActorError, exceptions.ObjectLostError, exceptions.OutOfMemoryError)
_ATTEMPTS = 4
# Results wait in memory until those before them are in, so jobs are reordered only this far.
_WINDOW_PER_WORKER = 5


class RayPool:
    def __init__(self, recipe: ClientRecipe, devices: list[torch.device], threads: int) -> None:
        self.size = len(devices)
        self._devices = devices
        self._surroundings = Surroundings(list(sys.path), os.environ.get("HOME"), threads)
        light, arrays = wire.detach_data(recipe, same_machine=True)
        self._setup = ray.put(ray.cloudpickle.dumps(light)), ray.put(arrays)
        self._tokens = itertools.count()
        self._actors: list[Any] = [None] * self.size

    def __enter__(self) -> Self:
        try:
            self._start(range(self.size))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        for actor in filter(None, self._actors):
            ray.kill(actor)

    def map(self, jobs: Sequence[Job]) -> Iterator[Any]:
        """The longest jobs of each window go first, so that the workers finish together."""
        window = _WINDOW_PER_WORKER * self.size
        waiting = deque(sorted(range(len(jobs)), key=lambda i: (i // window, -jobs[i].cost)))
        running: dict[Any, tuple[int, int]] = {}
        finished: dict[int, Any] = {}
        shared: dict[int, tuple[int, Any]] = {}
        attempts: Counter[int] = Counter()

        def send_jobs(oldest: int) -> None:
            while waiting and waiting[0] // window <= oldest // window + 1:
                load = Counter(slot for slot, _ in running.values())
                slot = min(range(self.size), key=load.__getitem__)
                # A second job in line hides the round trip; the last ones go to whoever is free.
                if load[slot] >= (2 if len(waiting) >= self.size else 1):
                    return
                job = jobs[index := waiting.popleft()]
                if id(job.shared) not in shared:
                    shared[id(job.shared)] = next(self._tokens), ray.put(wire.pack(job.shared))
                call = self._actors[slot].run.remote
                running[call(job.method, *shared[id(job.shared)], wire.pack(job.own()))] = (
                    slot,
                    index,
                )

        def take_back(slot: int, cause: Exception) -> None:
            lost = [ref for ref, (holder, _) in running.items() if holder == slot]
            indices = [running.pop(ref)[1] for ref in lost]
            attempts[indices[0]] += 1
            if attempts[indices[0]] == _ATTEMPTS:
                raise RunError(
                    f"a worker died {_ATTEMPTS} times on the same job; if memory ran out, lower "
                    "runtime.workers or client.batch_size"
                ) from cause
            _log.warning("A worker was lost. It is replaced, and its work is done again.")
            waiting.extendleft(reversed(indices))
            self._start([slot])

        for oldest in range(len(jobs)):
            send_jobs(oldest)
            while oldest not in finished:
                (ref,), _ = ray.wait(list(running))
                try:
                    result = _fetch(ref)
                except _LOST as cause:
                    take_back(running[ref][0], cause)
                else:
                    finished[running.pop(ref)[1]] = result
                send_jobs(oldest)
            yield wire.unpack(finished.pop(oldest))

    def _start(self, slots: Sequence[int], attempts: int = _ATTEMPTS) -> None:
        starting = {}
        for slot in slots:
            if self._actors[slot] is not None:
                ray.kill(self._actors[slot])
            self._actors[slot] = ray.remote(Actor).options(num_cpus=0).remote()
            device = str(self._devices[slot])
            starting[slot] = self._actors[slot].start.remote(
                self._surroundings, device, *self._setup
            )
        for slot, ref in starting.items():
            try:
                _fetch(ref)
            except _LOST as cause:
                if attempts == 1:
                    raise RunError(f"a Ray worker cannot be started: {cause}") from cause
                self._start([slot], attempts - 1)


def _fetch(ref: Any) -> Any:
    """An error inside a worker comes out as it would in this process."""
    try:
        return ray.get(ref)
    except exceptions.RayTaskError as error:
        raise error.cause from error
