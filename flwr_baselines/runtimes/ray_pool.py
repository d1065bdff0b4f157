"""Long-lived Ray actors that take jobs as they come free, and are replaced when they die."""

import itertools
import logging
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import ray
import ray.cloudpickle
import torch
from ray import exceptions

from clients.vector import Frozen
from flwr_baselines.assembly.building.clients import ClientSpec
from flwr_baselines.config import objects, plugins
from flwr_baselines.errors import Diverged, RunError
from flwr_baselines.runtimes import wire
from flwr_baselines.runtimes.ray_actor import Actor, Surroundings
from flwr_baselines.runtimes.ray_teams import Team
from flwr_baselines.runtimes.worker import Done, Job

_log = logging.getLogger(__name__)

_LOST = (exceptions.RayActorError, exceptions.ObjectLostError, exceptions.OutOfMemoryError)
# The variables that workers copy from the server. A private Ray has its own HOME, and a caller's
# Ray hides the GPUs that it has not handed out.
_INHERITED = ("HOME", "CUDA_VISIBLE_DEVICES")
_ATTEMPTS = 4
_START_SECONDS = 60
_NO_WORKER_SECONDS = 600
# Results wait in memory until those before them are in, so jobs are reordered only this far.
_WINDOW_PER_WORKER = 5


class RayPool:
    remote = True

    def __init__(self, spec: ClientSpec, model_bytes: int, team: Team, home: Surroundings) -> None:
        self.size, self._team, self._actors = len(team.devices), team, team.actors
        light, arrays = wire.detach_data(spec, same_machine=home.same_machine)
        self._setup = home, ray.put(ray.cloudpickle.dumps(light)), ray.put(arrays)
        self._small_model = model_bytes < 10**6
        self._frozen: tuple[Frozen | None, list[Any]] = None, []
        self._tokens = itertools.count()
        self._starting: dict[Any, int] = {}
        self._failed_starts: Counter[int] = Counter()

    def __enter__(self) -> Self:
        try:
            for slot in range(self.size):
                self._start(slot, anew=slot not in self._actors)
            # Wait for the workers, so that round 1 is timed like any other. A worker that takes
            # longer joins later.
            deadline = time.monotonic() + _START_SECONDS
            while self._starting and (left := deadline - time.monotonic()) > 0:
                for ref in ray.wait(list(self._starting), timeout=left)[0]:
                    self._welcome(ref)
        except BaseException:
            self._team.dismiss()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Keeps the workers for another run, unless this run broke off in an unknown state."""
        if error is not None and not isinstance(error, Diverged):
            self._team.dismiss()
        for actor in self._actors.values():
            actor.finish.remote()

    def map(self, jobs: Sequence[Job]) -> Iterator[Done]:
        """Runs the jobs, and yields their results in order.

        The longest jobs of each window are sent first, so that the workers finish together.
        """
        window = _WINDOW_PER_WORKER * self.size
        waiting = deque(sorted(range(len(jobs)), key=lambda i: (i // window, -jobs[i].cost)))
        running: dict[Any, tuple[int, int]] = {}
        finished: dict[int, Any] = {}
        shared: dict[int, tuple[int, Any, list[Any]]] = {}
        attempts: Counter[int] = Counter()
        uses_left = Counter(id(job.shared) for job in jobs)

        def send_jobs(oldest: int) -> None:
            ready = [slot for slot in self._actors if slot not in self._starting.values()]
            while ready and waiting and waiting[0] // window <= oldest // window + 1:
                load = Counter(slot for slot, _ in running.values())
                slot = min(ready, key=load.__getitem__)
                # Queueing a second job hides the round trip. The last jobs go to idle workers.
                if load[slot] >= (2 if len(waiting) >= len(ready) else 1):
                    return
                job = jobs[index := waiting.popleft()]
                if id(job.shared) not in shared:
                    packed = wire.pack(job.shared)
                    # Ray's object store pays only if the data is large or would be sent twice.
                    once = len(jobs) > self.size or not self._small_model
                    stored, frozen = ray.put(packed) if once else packed, self._stored_frozen(job)
                    shared[id(job.shared)] = next(self._tokens), stored, frozen
                arguments = job.method, *shared[id(job.shared)], wire.pack(job.own())
                strict = torch.are_deterministic_algorithms_enabled()
                running[self._actors[slot].run.remote(*arguments, strict)] = slot, index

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
            self._start(slot)

        for oldest in range(len(jobs)):
            send_jobs(oldest)
            while oldest not in finished:
                patience = None if running else _NO_WORKER_SECONDS
                done, _ = ray.wait([*self._starting, *running], timeout=patience)
                if not done:
                    raise RunError(f"Ray has had no room for a worker for {patience} s")
                if (ref := done[0]) in self._starting:
                    self._welcome(ref)
                else:
                    try:
                        finished[running[ref][1]] = _fetch(ref)
                        del running[ref]
                    except _LOST as cause:
                        take_back(running[ref][0], cause)
                send_jobs(oldest)
            uses_left[key := id(jobs[oldest].shared)] -= 1
            if not uses_left[key]:  # Otherwise per-client models would pile up.
                del shared[key]
            yield wire.unpack(finished.pop(oldest), frozen=wire.frozen_of(jobs[oldest].shared))

    def _stored_frozen(self, job: Job) -> list[Any]:
        """Stores the job's frozen tensors in Ray, and returns the reference inside a list.

        Ray does not fetch a reference that is in a list, so a worker fetches only tensors that are
        new to it.
        """
        if (frozen := wire.frozen_of(job.shared)) is None:
            return []
        if frozen is not self._frozen[0]:
            self._frozen = frozen, [ray.put(wire.pack(frozen))]
        return self._frozen[1]

    def _start(self, slot: int, anew: bool = True) -> None:
        """Starts a worker without waiting, as a cluster that lost a node may long lack room."""
        if anew:
            if slot in self._actors:
                ray.kill(self._actors[slot])
            self._actors[slot] = ray.remote(Actor).options(**self._team.options[slot]).remote()
        device = str(self._team.devices[slot])
        self._starting[self._actors[slot].start.remote(device, *self._setup)] = slot

    def _welcome(self, ref: Any) -> None:
        slot = self._starting.pop(ref)
        try:
            _fetch(ref)
            self._failed_starts[slot] = 0
        except _LOST as cause:
            self._failed_starts[slot] += 1
            if self._failed_starts[slot] == _ATTEMPTS:
                raise RunError(f"a Ray worker cannot be started: {cause}") from cause
            self._start(slot)


def surroundings(
    user_code: dict[str, Path], import_paths: list[str], threads: int, on_cluster: bool
) -> Surroundings:
    files = {name: path for name, path in user_code.items() if plugins.is_users(name, path)}
    named = [path.partition(":") for path in import_paths]
    in_main = [name.partition(".")[0] for module, _, name in named if module == "__main__"]
    main = sys.modules["__main__"]
    return Surroundings(
        path=list(sys.path),
        environment={} if on_cluster else {name: os.environ.get(name) for name in _INHERITED},
        threads=threads,
        same_machine=not on_cluster,
        sources={n: (str(p), p.read_bytes()) for n, p in files.items() if p.suffix == ".py"},
        from_main=ray.cloudpickle.dumps({name: getattr(main, name) for name in in_main}),
        given=objects.pickled(import_paths),
    )


def _fetch(ref: Any) -> Any:
    """Returns a job's result. A worker's error is raised as if it happened in this process."""
    try:
        return ray.get(ref)
    except exceptions.RayTaskError as error:
        raise error.cause from error
