"""On a CUDA machine: run the CUDA tests, check that runs repeat, and time the ResNet-18 recipe.

It needs no download and no Ray: the images are generated, in CIFAR-10's number and size.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

import flwr_baselines
from benchmarks.watch import ROOT, scratch

OPTIONS: dict[str, dict[str, Any]] = {
    "exact": {},
    "bf16": {"precision": "bf16"},
    "cuda_graphs": {"cuda_graphs": True},
    "batch_clients 10": {"batch_clients": 10},
    "fast": {"fast": True},
    "fast, batch_clients 10": {"fast": True, "batch_clients": 10},
    "compile": {"compile": True},
}
_RECIPE_ROUNDS, _EVALUATE_EVERY = 4000, 20
# No further option is begun after this, which keeps the whole check under ten minutes.
_BUDGET_SECONDS = 360


def timed_run(out: Path, overrides: dict[str, Any]) -> tuple[dict[str, Any], float, float]:
    """The summary, and the seconds of a round and of an evaluation."""
    lines: list[tuple[float, dict[str, Any]]] = []
    summary = flwr_baselines.run(
        "fedavg",
        out,
        overrides=overrides,
        progress=False,
        on_round=lambda line: lines.append((time.perf_counter(), line)),
    )
    (before, _), (after, last) = lines[-2:]
    per_round = median(line["seconds"] for _, line in lines[len(lines) // 2 :])
    return summary, per_round, after - before - last["seconds"]


def check(folder: Path, device: str, rounds: int, further: dict[str, Any], deadline: float) -> bool:
    rng = np.random.default_rng(0)
    arrays: dict[str, Any] = {}
    for split, count in (("train", 50_000), ("test", 10_000)):
        arrays[f"x_{split}"] = rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
        arrays[f"y_{split}"] = np.arange(count) % 10
    np.savez(folder / "data.npz", **arrays)
    base = {
        "data": {"name": "npz", "root": folder / "data.npz"},
        "rounds": rounds,
        "evaluation.every": rounds // 2,
        "runtime.engine": "local",
        "runtime.device": device,
        **further,
    }
    repeats = True
    for index, (name, runtime) in enumerate(OPTIONS.items()):
        if index and time.monotonic() > deadline:
            print(f"{name}: not run, for lack of time")
            continue
        summary, per_round, evaluation = timed_run(folder / name, base | {"runtime": runtime})
        minutes = _RECIPE_ROUNDS * (per_round + evaluation / _EVALUATE_EVERY) / 60
        print(
            f"{name}: {per_round:.3f} s a round, {evaluation:.2f} s an evaluation; "
            f"{_RECIPE_ROUNDS:,} rounds would take {minutes:.1f} min. In use: {summary['tuning']}",
            flush=True,
        )
        if not runtime:
            repeats = (
                timed_run(folder / "again", base)[0]["weights_sha256"] == summary["weights_sha256"]
            )
            print("Two runs give one hash." if repeats else "FAILED: two runs give two hashes.")
    return repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=16, help="of each timed run")
    rounds = max(parser.parse_args().rounds, 2)
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no CUDA device.")
    deadline = time.monotonic() + _BUDGET_SECONDS
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    tests = subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/test_cuda.py"], cwd=ROOT)
    with scratch() as folder:
        repeats = check(folder, "cuda:0", rounds, {}, deadline)
    sys.exit(tests.returncode or not repeats)


if __name__ == "__main__":
    main()
