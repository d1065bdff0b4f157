"""Seconds per round for us, Flower's simulation, pfl, bare steps and a vmap loop, taken in turn."""

import argparse
import importlib.util
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.turns import take_turns
from benchmarks.watch import ROOT, Watched, checked_out, scratch, watch
from benchmarks.workloads import READY, WORKLOADS, Result, Task, Workload, write_generated_table
from flwr_baselines.datasets.arrays.npz import npz
from flwr_baselines.datasets.images.cifar import cifar10
from flwr_baselines.datasets.images.folder import folder as image_folder
from flwr_baselines.runtimes.hardware import describe
from partitions import Partition, Share, dirichlet

_TEST_IMAGES = 1000
_OURS = "benchmarks.contenders.ours"
# A contender's module, and what goes after the task's own arguments.
CONTENDERS = {
    "batched": (_OURS, ["runtime.batch_clients=auto"]),
    "fast": (_OURS, ["runtime.fast=true"]),
    "exact": (_OURS, []),
    "flower": ("benchmarks.contenders.flower", []),
    "pfl": ("benchmarks.contenders.apple_pfl", []),
    "bare": ("benchmarks.contenders.bare", []),
    "vmap": ("benchmarks.contenders.vmap", []),
}


def contenders_of(workload: Workload) -> tuple[str, ...]:
    if workload.unequal or workload.private:
        return "fast", "exact"
    if workload.table:
        return "fast", "exact", "pfl", "vmap"
    return "batched", "exact", "flower", "pfl", "bare"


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


def prepare_table(task: Task) -> None:
    workload, rng = task.workload, np.random.default_rng(0)
    count = workload.clients * workload.examples
    if not task.data_file.exists():
        write_generated_table(task.data_file, count)
        npz(str(task.data_file))  # Decoded once, untimed.
    sizes = np.full(workload.clients, workload.examples)
    if workload.unequal:
        weights = rng.lognormal(size=workload.clients)
        sizes = 1 + rng.multinomial(count - workload.clients, weights / weights.sum())
    dealt = np.split(rng.permutation(count), np.cumsum(sizes)[:-1])
    shares = [Share(own, own[:0]) for own in dealt]
    task.partition_file.write_text(Partition(shares, dealt[0][:0]).to_json())


def contend(task: Task, module: str, overrides: list[str]) -> tuple[Result, Watched]:
    on_cpu, launcher = task.workload.device == "cpu", []
    if module == CONTENDERS["pfl"][0]:
        # Under this launcher pfl gives each process a GPU of its own.
        processes = task.workload.workers if on_cpu else 1
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        launcher.append("--master-addr=127.0.0.1")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {}
    watched = watch([*launcher, "-m", module, task.name, task.folder, *overrides], 3, **hidden)
    return Result.find(watched.output), watched


def seconds_per_round(task: Task, result: Result) -> float:
    timed = result.round_ends[task.workload.warm_up - 1 :]
    return (timed[-1] - timed[0]) / (len(timed) - 1)


def measure(task: Task, contender: str) -> dict[str, Any]:
    result, watched = contend(task, *CONTENDERS[contender])
    return {
        "round": seconds_per_round(task, result),
        "first": result.round_ends[0] - watched.started,
        "memory": watched.peak_megabytes,
        "accuracy": result.accuracy,
        "losses": result.losses,
    }


def compare(tasks: list[Task], contenders: list[str], repeats: int, earlier: Path) -> None:
    """The working tree and an earlier commit, in pairs of runs that take turns."""
    columns = ["s/round", "earlier", "÷ earlier", "range", "peak PSS", "earlier", "same weights"]
    print(f"\n| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for task, contender in product(tasks, contenders):
        if contender not in contenders_of(task.workload):
            continue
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


def report(name: str, runs: dict[str, list[dict[str, Any]]]) -> None:
    def values(contender: str, key: str) -> list[float]:
        return [value for run in runs[contender] if (value := run[key]) is not None]

    peers = [peer for peer in ("flower", "pfl", "bare", "vmap") if peer in runs]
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
    if {"fast", "exact"} <= runs.keys():
        gap = np.abs(np.subtract(runs["fast"][0]["losses"], runs["exact"][0]["losses"])).max()
        print(f"\nThe training losses of fast and exact differ by at most {gap:.1e}.")


def read_cifar(path: str | None) -> dict[str, Any]:
    if path is None:
        return dict(cifar10(None).arrays)
    read = npz if path.endswith(".npz") else image_folder
    return dict(read(str(Path(path).resolve())).arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="CIFAR-10 as an npz or a folder; by default a download")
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
    on_images = any(not WORKLOADS[name].table for name in options.workloads)
    images = read_cifar(options.data) if on_images else {}
    with scratch() as folder:
        tasks = [Task(name, folder) for name in options.workloads]
        if on_images:
            prepare(folder, images, [name for name, each in WORKLOADS.items() if not each.table])
        for task in tasks:
            if task.workload.table:
                prepare_table(task)
        if options.beside:
            ours = [each for each in options.contenders if CONTENDERS[each][0] == _OURS]
            compare(tasks, ours, options.repeats, checked_out(options.beside, folder / "earlier"))
            options.contenders = [each for each in options.contenders if each not in ours]
        for task in tasks:
            taking_part = [c for c in contenders_of(task.workload) if c in options.contenders]
            runs = defaultdict(list)
            for _, contender in product(range(options.repeats), taking_part):
                runs[contender].append(measure(task, contender))
            if runs:
                report(task.name, runs)


if __name__ == "__main__":
    main()
