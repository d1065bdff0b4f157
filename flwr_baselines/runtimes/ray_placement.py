"""Chooses the Ray options that place each worker on a machine and a GPU."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
import torch
from ray.util import scheduling_strategies as strategies

Options = dict[str, Any]


@contextmanager
def on_this_machine(devices: list[torch.device]) -> Iterator[list[Options]]:
    """Yields the options for local workers. They get a GPU by index, so ask Ray for none."""
    options: Options = {"num_cpus": 0}
    if devices[0].type == "cuda":
        node = ray.get_runtime_context().get_node_id()
        options["scheduling_strategy"] = strategies.NodeAffinitySchedulingStrategy(node, soft=False)
    yield [options] * len(devices)


@contextmanager
def on_cluster(workers: int, gpus: int, threads: int) -> Iterator[list[Options]]:
    """Yields the options for workers on a cluster, spread evenly over its GPUs.

    Ray packs fractions of a GPU onto as few GPUs as it can, so each GPU is first reserved whole.
    """
    if not gpus:
        yield [{"num_cpus": threads, "scheduling_strategy": "SPREAD"}] * workers
        return
    with ExitStack() as reserved:
        by_gpu = []
        for gpu in range(min(gpus, workers)):
            count = len(range(gpu, workers, gpus))
            # One group per GPU, so that a busy or lost GPU does not hold up the others' workers.
            group = ray.util.placement_group([{"GPU": 1, "CPU": count * threads}])
            reserved.callback(ray.util.remove_placement_group, group)
            by_gpu.append(
                {
                    "num_cpus": threads,
                    "num_gpus": math.floor(1000 / count) / 1000,
                    "scheduling_strategy": strategies.PlacementGroupSchedulingStrategy(group, 0),
                }
            )
        yield [by_gpu[worker % gpus] for worker in range(workers)]
