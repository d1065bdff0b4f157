"""This project: on Ray, or in one process on one core or a GPU. Further arguments are overrides."""

import sys
import tempfile
import time
from typing import Any

import torch

import flwr_baselines
from benchmarks.workloads import LR, MEAN, READY, STD, WORKERS, Result, Task
from flwr_baselines.config.loader import parse_overrides


def main(task: Task) -> None:
    workload = task.workload
    on_gpu = workload.device != "cpu"
    config = {
        "rounds": workload.rounds,
        "clients_per_round": workload.cohort,
        "data": {"name": "npz", "root": task.data_file, "mean": MEAN, "std": STD},
        "partition": {"file": task.partition_file},
        "model": workload.model,
        "client": {"lr": LR, "batch_size": workload.batch},
        "evaluation": {"every": 0},
        "runtime": {"device": workload.device, "workers": "auto" if on_gpu else WORKERS},
    }
    if workload.table:
        config["data"] = {"name": "npz", "root": task.data_file}
        config["runtime"] = {"device": workload.device, "engine": "local"}
    if workload.private:
        config["privacy"] = {"clip": 0.1, "noise_multiplier": 1.0}
    ends: list[float] = []
    losses: list[float] = []

    def note(line: dict[str, Any]) -> None:
        # The last round is followed by the one evaluation, which no contender is timed on.
        ends.append(ends[-1] + line["seconds"] if "test_accuracy" in line else time.time())
        losses.append(line["train_loss"])
        if len(ends) == workload.warm_up:
            print(READY, flush=True)

    with tempfile.TemporaryDirectory() as out:
        overrides = parse_overrides(sys.argv[3:])
        summary = flwr_baselines.run(config, out, overrides=overrides, on_round=note)
    peak = torch.cuda.max_memory_reserved() if on_gpu else None
    Result(ends, summary["test_accuracy"], summary, peak, losses).announce()


if __name__ == "__main__":
    main(Task.from_arguments())
