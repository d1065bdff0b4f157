"""Seconds per round for us, Flower's simulation, pfl and bare steps, taken in turn."""

import argparse
import importlib.util
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.watch import scratch, watch
from benchmarks.workloads import WORKERS, WORKLOADS, Result, Task
from flwr_baselines.datasets.cifar import cifar10
from flwr_baselines.datasets.folder import folder as image_folder
from flwr_baselines.datasets.npz import npz
from flwr_baselines.runtimes.hardware import describe
from partitions import Partition, Share, dirichlet

_TEST_IMAGES = 1000
_TORCHRUN = [
    "-m",
    "torch.distributed.run",
    f"--nproc-per-node={WORKERS}",
    "--master-addr=127.0.0.1",
]
# What goes before and after the task's own arguments.
CONTENDERS: dict[str, tuple[list[str], list[str]]] = {
    "batched": (["-m", "benchmarks.contenders.ours"], ["runtime.batch_clients=auto"]),
    "exact": (["-m", "benchmarks.contenders.ours"], []),
    "flower": (["-m", "benchmarks.contenders.flower"], []),
    "pfl": ([*_TORCHRUN, "-m", "benchmarks.contenders.apple_pfl"], []),
    "bare": (["-m", "benchmarks.contenders.bare"], []),
}


def prepare(folder: Path, arrays: dict[str, Any]) -> None:
    rng = np.random.default_rng(0)
    test = rng.choice(len(arrays["y_test"]), _TEST_IMAGES, replace=False)
    arrays |= {name: arrays[name][test] for name in ("x_test", "y_test")}
    np.savez(folder / "data.npz", **arrays)
    npz(str(folder / "data.npz"))  # Decoded once, untimed.
    for name, workload in WORKLOADS.items():
        dealt = dirichlet(arrays["y_train"], workload.clients, rng, alpha=1.0)
        shares = [Share(rng.permutation(own)[: workload.examples], own[:0]) for own in dealt]
        Task(name, folder).partition_file.write_text(Partition(shares, dealt[0][:0]).to_json())


def measure(task: Task, contender: str) -> dict[str, float | None]:
    before, after = CONTENDERS[contender]
    watched = watch([*before, task.name, task.folder, *after], every=3)
    result, workload = Result.find(watched.output), task.workload
    timed = result.round_ends[workload.warm_up - 1 :]
    return {
        "round": (timed[-1] - timed[0]) / (len(timed) - 1),
        "first": result.round_ends[0] - watched.started,
        "memory": watched.peak_megabytes,
        "accuracy": result.accuracy,
    }


def report(name: str, runs: dict[str, list[dict[str, float | None]]]) -> None:
    def values(contender: str, key: str) -> list[float]:
        return [value for run in runs[contender] if (value := run[key]) is not None]

    peers = [peer for peer in ("flower", "pfl", "bare") if peer in runs]
    print(f"\nWorkload {name}: {WORKLOADS[name]}\n")
    columns = [
        "s/round",
        "range",
        *(f"{peer} ÷" for peer in peers),
        "first round",
        "peak PSS",
        "accuracy",
    ]
    print(f"| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for contender in runs:
        seconds, accuracy = values(contender, "round"), values(contender, "accuracy")
        cells = [
            f"{median(seconds):.3f}",
            f"{min(seconds):.3f}–{max(seconds):.3f}",
            *(f"{median(values(peer, 'round')) / median(seconds):.2f}" for peer in peers),
            f"{median(values(contender, 'first')):.1f} s",
            f"{median(values(contender, 'memory')):,.0f} MB",
            f"{median(accuracy):.1%}" if accuracy else "",
        ]
        print(f"| {contender} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="CIFAR-10 as an image folder; by default it is downloaded")
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=WORKLOADS)
    parser.add_argument("--contenders", nargs="+", default=list(CONTENDERS), choices=CONTENDERS)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if "pfl" in options.contenders and not importlib.util.find_spec("pfl"):
        print('pfl is left out; `pip install ".[benchmark]"` brings it.')
        options.contenders.remove("pfl")
    print(describe(torch.device("cpu")), f"torch {torch.__version__}")
    cifar = image_folder(str(Path(options.data).resolve())) if options.data else cifar10(None)
    with scratch() as folder:
        prepare(folder, dict(cifar.arrays))
        for name in options.workloads:
            runs = defaultdict(list)
            for _ in range(options.repeats):
                for contender in options.contenders:
                    runs[contender].append(measure(Task(name, folder), contender))
            report(name, runs)


if __name__ == "__main__":
    main()
