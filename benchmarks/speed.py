"""Seconds per round for us, Flower's simulation, pfl and bare steps, taken in turn."""

import argparse
import importlib.util
import shutil
import subprocess
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.turns import take_turns
from benchmarks.watch import ROOT, Watched, scratch, watch
from benchmarks.workloads import READY, WORKERS, WORKLOADS, Result, Task
from flwr_baselines.datasets.cifar import cifar10
from flwr_baselines.datasets.folder import folder as image_folder
from flwr_baselines.datasets.npz import npz
from flwr_baselines.runtimes.hardware import describe
from partitions import Partition, Share, dirichlet

_TEST_IMAGES = 1000
_OURS = "benchmarks.contenders.ours"
# A contender's module, and what goes after the task's own arguments.
CONTENDERS = {
    "batched": (_OURS, ["runtime.batch_clients=auto"]),
    "exact": (_OURS, []),
    "flower": ("benchmarks.contenders.flower", []),
    "pfl": ("benchmarks.contenders.apple_pfl", []),
    "bare": ("benchmarks.contenders.bare", []),
}


def prepare(folder: Path, arrays: dict[str, Any], names: list[str]) -> None:
    rng = np.random.default_rng(0)
    test = rng.choice(count := len(arrays["y_test"]), min(_TEST_IMAGES, count), replace=False)
    arrays |= {name: arrays[name][test] for name in ("x_test", "y_test")}
    np.savez(folder / "data.npz", **arrays)
    npz(str(folder / "data.npz"))  # Decoded once, untimed.
    for task in (Task(name, folder) for name in names):
        dealt = dirichlet(arrays["y_train"], task.workload.clients, rng, alpha=1.0)
        shares = [Share(rng.permutation(own)[: task.workload.examples], own[:0]) for own in dealt]
        task.partition_file.write_text(Partition(shares, dealt[0][:0]).to_json())


def contend(task: Task, module: str, overrides: list[str]) -> tuple[Result, Watched]:
    on_cpu, launcher = task.workload.device == "cpu", []
    if module == CONTENDERS["pfl"][0]:
        # Under this launcher pfl gives each process a GPU of its own.
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={WORKERS if on_cpu else 1}"]
        launcher.append("--master-addr=127.0.0.1")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {}
    watched = watch([*launcher, "-m", module, task.name, task.folder, *overrides], 3, **hidden)
    return Result.find(watched.output), watched


def seconds_per_round(task: Task, result: Result) -> float:
    timed = result.round_ends[task.workload.warm_up - 1 :]
    return (timed[-1] - timed[0]) / (len(timed) - 1)


def measure(task: Task, contender: str) -> dict[str, float | None]:
    result, watched = contend(task, *CONTENDERS[contender])
    return {
        "round": seconds_per_round(task, result),
        "first": result.round_ends[0] - watched.started,
        "memory": watched.peak_megabytes,
        "accuracy": result.accuracy,
    }


def checked_out(commit: str, folder: Path) -> Path:
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    shutil.copytree(ROOT / "benchmarks", folder / "benchmarks", dirs_exist_ok=True)
    return folder


def compare(tasks: list[Task], contenders: list[str], repeats: int, earlier: Path) -> None:
    """The working tree and an earlier commit, in pairs of runs that take turns."""
    columns = ["s/round", "earlier", "÷ earlier", "range", "peak PSS", "earlier", "same weights"]
    print(f"\n| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for task, contender in product(tasks, contenders):
        module, overrides = CONTENDERS[contender]
        arguments = ["-m", module, task.name, task.folder, *overrides]
        seconds, memory, hashes = defaultdict(list), defaultdict(list), set()
        for repeat in range(repeats):
            roots = [earlier, ROOT] if repeat % 2 else [ROOT, earlier]
            players = take_turns(arguments, roots, READY, CUDA_VISIBLE_DEVICES="")
            for root, player in zip(roots, players, strict=True):
                result = Result.find(player.output)
                by_own_clock = replace(
                    result, round_ends=[*map(player.clock_at, result.round_ends)]
                )
                seconds[root].append(seconds_per_round(task, by_own_clock))
                memory[root].append(player.peak_megabytes)
                hashes.add((result.summary or {})["weights_sha256"])
        ratios = np.divide(seconds[ROOT], seconds[earlier])
        cells = [
            *(f"{median(seconds[root]):.3f}" for root in (ROOT, earlier)),
            f"{np.median(ratios):.3f}",
            f"{ratios.min():.3f}–{ratios.max():.3f}",
            *(f"{median(memory[root]):,.0f} MB" for root in (ROOT, earlier)),
            "yes" if len(hashes) == 1 else "no",
        ]
        print(f"| {task.name}, {contender} | {' | '.join(cells)} |", flush=True)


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
    parser.add_argument(
        "--beside", metavar="COMMIT", help="time our rows in turns with that commit"
    )
    options = parser.parse_args()
    if "pfl" in options.contenders and not importlib.util.find_spec("pfl"):
        print('pfl is left out; `pip install ".[benchmark]"` brings it.')
        options.contenders.remove("pfl")
    print(describe(torch.device("cpu")), f"torch {torch.__version__}")
    cifar = image_folder(str(Path(options.data).resolve())) if options.data else cifar10(None)
    with scratch() as folder:
        prepare(folder, dict(cifar.arrays), list(WORKLOADS))
        if options.beside:
            tasks = [Task(name, folder) for name in options.workloads]
            ours = [each for each in options.contenders if CONTENDERS[each][0] == _OURS]
            compare(tasks, ours, options.repeats, checked_out(options.beside, folder / "earlier"))
            options.contenders = [each for each in options.contenders if each not in ours]
        for name in options.workloads if options.contenders else ():
            runs = defaultdict(list)
            for _ in range(options.repeats):
                for contender in options.contenders:
                    runs[contender].append(measure(Task(name, folder), contender))
            report(name, runs)


if __name__ == "__main__":
    main()
