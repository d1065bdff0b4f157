"""On a CUDA machine: run the CUDA tests, and time workload C beside Flower's simulation and pfl.

It needs no download: the images are generated. Without a GPU it runs a small form, which shows
that the check works and nothing about speed. It fails for a wrong result, not for a missed target.
"""

import argparse
import importlib.util
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import flwr_baselines
from benchmarks import speed
from benchmarks.watch import ROOT, scratch
from benchmarks.workloads import Result, Task, write_generated_images
from flwr_baselines.host.resources import usable_cores

_RECIPE_ROUNDS, _EVALUATE_EVERY = 4000, 20
# No peer is begun after this, which keeps the whole check under eight minutes.
_BUDGET_SECONDS = 380


def verdict(holds: bool, claim: str) -> bool:
    print(f"{'ok' if holds else 'FAILED'}: {claim}", flush=True)
    return holds


def cuda_tests_pass() -> bool:
    """Without a GPU, those that the stand-in can take are left to `make test`."""
    marker = "cuda" if torch.cuda.is_available() else "real_gpu"
    command = [sys.executable, "-m", "pytest", "-q", "-m", marker, "--show-capture=no"]
    if torch.cuda.is_available() and importlib.util.find_spec("xdist"):
        command += ["--numprocesses", str(min(usable_cores(), 8))]
    return verdict(subprocess.run(command, cwd=ROOT).returncode == 0, "no CUDA test fails")


def time_contenders(task: Task, deadline: float) -> tuple[dict[str, Result], dict[str, float]]:
    ours, lanes = speed.CONTENDERS["exact"][0], task.workload.cohort
    rows = {
        "plain": (ours, ["runtime=local", "runtime.lanes=0"]),
        "lanes": (ours, ["runtime=local", f"runtime.lanes={lanes}"]),
        "fast": (ours, ["runtime=local", "runtime.fast=true"]),
        **{peer: speed.CONTENDERS[peer] for peer in ("pfl", "flower")},
    }
    results, seconds = {}, {}
    for name, (module, overrides) in rows.items():
        if name == "pfl" and not importlib.util.find_spec("pfl"):
            print('pfl: left out; `pip install ".[benchmark]"` brings it')
        elif module != ours and time.monotonic() > deadline:
            print(f"{name}: left out, for lack of time")
        else:
            results[name] = result = speed.contend(task, module, overrides)[0]
            seconds[name] = speed.seconds_per_round(task, result)
            used = f", with {result.summary['tuning']}" if result.summary else ""
            print(f"{name}: {1000 * seconds[name]:.1f} ms a round{used}", flush=True)
    return results, seconds


def show_targets(seconds: dict[str, float], peak_bytes: int) -> None:
    """They are for an H100."""
    at_least = {
        f"{slow} ÷ {quick}": (seconds[slow] / seconds[quick], target)
        for slow, quick, target in (
            ("plain", "lanes", 4),
            ("pfl", "fast", 20),
            ("flower", "fast", 50),
        )
        if slow in seconds
    }
    at_most = {"fast, ms a round": (1000 * seconds["fast"], 25), "peak GB": (peak_bytes / 1e9, 8)}
    for name, (found, target) in (at_least | at_most).items():
        met = found >= target if name in at_least else found <= target
        print(f"{name}: {found:.1f}, which {'meets' if met else 'MISSES'} the target of {target}")


def recipe_repeats(folder: Path, overrides: dict[str, Any]) -> bool:
    """Also projects the whole recipe's time from the rounds after the first evaluation."""
    ends: list[float] = []
    hashes = {
        flwr_baselines.run(
            "fedadam",
            folder / out,
            overrides=overrides,
            progress=False,
            on_round=lambda line: ends.append(time.perf_counter()),
        )["weights_sha256"]
        for out in ("first", "second")
    }
    timed = ends[overrides["rounds"] + _EVALUATE_EVERY - 1 :]
    projected = _RECIPE_ROUNDS * (timed[-1] - timed[0]) / (len(timed) - 1)
    print(f"Projection: {_RECIPE_ROUNDS:,} rounds with their evaluations take {projected:.0f} s")
    return verdict(len(hashes) == 1, "two fast runs give one hash")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="the small form, on the CPU")
    small = parser.parse_args().small or not torch.cuda.is_available()
    started = time.monotonic()
    where = "The small form, on the CPU" if small else torch.cuda.get_device_name()
    print(f"{where}, torch {torch.__version__}", flush=True)
    sound = [cuda_tests_pass()]
    with scratch() as folder:
        task = Task("small" if small else "C-gpu", folder)
        images = write_generated_images(folder / "all.npz", 1000 if small else 50_000)
        speed.prepare(folder, dict(np.load(images)), [task.name])
        recipe = {
            "data": {"name": "npz", "root": images},
            "model": task.workload.model,
            "partition.clients": task.workload.clients,
            "clients_per_round": task.workload.cohort,
            "evaluation": {"every": _EVALUATE_EVERY, "test": "every"},
            "rounds": _EVALUATE_EVERY * (2 if small else 6),
            "runtime": {"engine": "local", "device": task.workload.device, "fast": True},
        }
        sound.append(recipe_repeats(folder, recipe))
        results, seconds = time_contenders(task, started + _BUDGET_SECONDS)
    plain, lanes, fast = (results[name].summary or {} for name in ("plain", "lanes", "fast"))
    same = lanes["weights_sha256"] == plain["weights_sha256"] and lanes["tuning"]["lanes"] > 0
    sound.append(verdict(same, "lanes give the plain path's hash"))
    if not small:
        in_use = all(fast["tuning"][key] for key in ("lanes", "cuda_graphs", "gpu_kernels"))
        sound.append(verdict(in_use, "fast has lanes, graphs and the fused kernels"))
        show_targets(seconds, max(result.gpu_bytes or 0 for result in results.values()))
    print(f"The check took {time.monotonic() - started:.0f} s.")
    sys.exit(not all(sound))


if __name__ == "__main__":
    main()
