"""A sweep's runs: in this process, or side by side in processes of their own."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from flwr_baselines.config import objects
from flwr_baselines.config.loader import flatten, load_config
from flwr_baselines.config.schema import Config
from flwr_baselines.errors import Diverged, InputError, RunError
from flwr_baselines.runtimes import hardware
from flwr_baselines.training.launch import simulate
from flwr_baselines.training.request import Request

Outcome = tuple[str, bool]
"""A message on how a run ended, and whether it failed for a reason other than divergence."""


@dataclass(frozen=True)
class Run:
    label: str
    config: Config
    folder: Path
    shown: bool = False
    is_shared: bool = False
    """Whether another shard of the sweep may be running this run too."""


def side_by_side(runs: Sequence[Run], jobs: int) -> Generator[tuple[Run, Outcome], None, None]:
    """Train `jobs` runs at a time, and yield each run with its outcome when it ends.

    Each job has its own process pool, because one killed process breaks a whole pool.
    """
    spawn, others = multiprocessing.get_context("spawn"), set(multiprocessing.active_children())
    given = objects.pickled(name for run in runs for name in objects.names_in(flatten(run.config)))
    pools: dict[int, ProcessPoolExecutor] = {}
    running: dict[Future[Outcome], tuple[int, Run]] = {}
    waiting, free = deque(runs), deque(range(jobs))
    try:
        while waiting or running:
            while waiting and free:
                if (slot := free.popleft()) not in pools:
                    pools[slot] = ProcessPoolExecutor(1, spawn, _begin_job, (given,))
                run = waiting.popleft()
                running[pools[slot].submit(_run_in_slot, run, slot)] = slot, run
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                slot, run = running.pop(future)
                free.append(slot)
                if isinstance(future.exception(), BrokenProcessPool):
                    pools.pop(slot).shutdown()
                    yield run, ("its process was killed, perhaps for lack of memory", True)
                else:
                    yield run, future.result()
    finally:
        own = set(multiprocessing.active_children()) - others
        for pool in pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
        for process in own:
            process.terminate()  # SIGTERM makes a run save its checkpoint.
        for process in own:
            process.join()


def _begin_job(given: bytes) -> None:
    objects.adopt(given)

    def follow_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)  # An orphan would keep its run folder locked.

    threading.Thread(target=follow_parent, daemon=True).start()


def _run_in_slot(run: Run, slot: int) -> Outcome:
    runtime = run.config.runtime
    if runtime.address is None:
        devices = hardware.choose_devices(runtime.device)
        place = {"engine": "local", "device": str(devices[slot % len(devices)])}
        run = replace(run, config=load_config(run.config, {"runtime": place}))
    try:
        return run_one(run)
    except KeyboardInterrupt:
        os._exit(130)  # Else the pool would hand this process the next run.


def run_one(run: Run) -> Outcome:
    if not run.is_shared:
        return _outcome_of(run)
    claim = FileLock(run.folder.with_name(f".{run.folder.name}.lock"))
    try:
        claim.acquire(blocking=False)
    except Timeout:
        return "another shard is running it", False
    try:
        return _outcome_of(run)
    finally:
        claim.release()


def _outcome_of(run: Run) -> Outcome:
    try:
        summary = simulate(Request.of(run.config, run.folder, True, False, run.shown))
    except Diverged as error:
        return f"diverged in round {error.round}", False
    except (InputError, RunError) as error:
        return str(error), True
    score = summary["selection"]["score"]
    return f"{score} {summary[score]:.4f}" if summary.get(score) is not None else "finished", False
