"""Only a round's steps: forward, backward and SGD on a fixed batch, one process per core.

They have the advantages that ours have: channels-last, and an allocator that keeps its memory.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from benchmarks.workloads import LR, WORKERS, Result, Task, normalised
from flwr_baselines.runtimes.hardware import compute_alike


def _work(task: Task, start_together: Any) -> list[float]:
    workload = task.workload
    compute_alike(1, torch.device("cpu"))
    model = task.model().to(memory_format=torch.channels_last)
    images, labels = task.split("test")
    inputs = normalised(images[: workload.batch]).contiguous(memory_format=torch.channels_last)
    targets = torch.from_numpy(labels[: workload.batch])
    # A model that learns its one batch by heart ends in slow, denormal gradients.
    optimiser = torch.optim.SGD(model.parameters(), LR / 1000, foreach=True)
    start_together.wait()
    ends = []
    for _ in range(workload.rounds):
        for _ in range(workload.cohort * workload.examples // workload.batch // WORKERS):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), targets).backward()
            optimiser.step()
        ends.append(time.time())
    return ends


def main(task: Task) -> None:
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(WORKERS, spawn) as pool:
        each = pool.map(_work, [task] * WORKERS, [manager.Barrier(WORKERS)] * WORKERS)
        Result([sum(ends) / WORKERS for ends in zip(*each, strict=True)], None).announce()


if __name__ == "__main__":
    main(Task.from_arguments())
