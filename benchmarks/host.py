"""The host's share of a GPU round: the Python of a steady `fedadam` round in ten lanes.

It runs on a CPU. Replays are left out, and so is nearly all arithmetic: the network has the layers
and tensors of ResNet-18, but a 32nd of its channels. CUDA's own calls, which switch streams and
launch graphs, are not in the figure.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
from torch import nn

import flwr_baselines
from benchmarks.watch import ROOT, checked_out, scratch
from benchmarks.workloads import write_generated_images
from clients import vector
from clients.engine import streams
from flwr_baselines.models import resnet

TARGET_MILLISECONDS = 10
# By then each graph has had its warm-up, and has been recorded.
STEADY_ROUND = 3
_TIMED_ROUNDS = 200


class _Idle(streams.Stream):
    def record(self, work: streams.Work) -> streams.Work:
        work()
        return lambda: None


@contextmanager
def without_replays() -> Iterator[None]:
    """Meanwhile the host does on a CPU what it would do for a GPU, and a replay does nothing.

    The results mean nothing, so the check at the start is switched off.
    """
    # `--beside` also runs this file on earlier commits, so it must find their modules too.
    home = "clients.engine.streams" if hasattr(streams, "has_graphs") else "clients.devices"
    with (
        patch.object(streams, "open_stream", lambda device, on_trial: _Idle()),
        patch(f"{home}.has_graphs", lambda device: True),
        patch.object(vector, "_CPU_BLOCK", sys.maxsize),  # Only a CPU cuts vectors into blocks.
        patch("flwr_baselines.assembly.experiment.SelfCheck.disagreement", return_value=None),
    ):
        yield


def narrow_resnet18(classes: int, channels: int, size: tuple[int, int]) -> nn.Module:
    """No config asks for one this narrow, so it takes a private function."""
    network = resnet._network  # noqa: SLF001
    return network(classes, channels, size, "group", 2, (2, 2, 2, 2), bottleneck=False)


def narrow_fedadam(images: Path) -> flwr_baselines.Config:
    keys = {
        "data": {"name": "npz", "root": images},
        "model": "benchmarks.host:narrow_resnet18",
        "runtime": {"device": "cpu", "lanes": 10},
    }
    return flwr_baselines.load_config("fedadam", keys)


class _Enough(Exception):
    pass


def run_rounds(config: flwr_baselines.Config, rounds: int, on_round: Callable[[int], None]) -> None:
    """That many rounds in this process, without any evaluation or checkpoint."""

    def note(line: dict[str, Any]) -> None:
        on_round(line["round"])
        if line["round"] == rounds:
            raise _Enough

    never = rounds + 1
    quiet = {"rounds": never, "evaluation.every": 0, "checkpoint.every": never, "runtime": "local"}
    with tempfile.TemporaryDirectory() as out, suppress(_Enough):
        flwr_baselines.run(config, out, overrides=quiet, progress=False, on_round=note)


def milliseconds_per_round(images: Path) -> float:
    """The mean from the end of one round to the end of the next, in this thread's CPU time."""
    ends: list[float] = []
    with without_replays():
        rounds = STEADY_ROUND + _TIMED_ROUNDS
        run_rounds(narrow_fedadam(images), rounds, lambda _: ends.append(time.thread_time()))
    return 1000 * float(np.diff(ends[STEADY_ROUND - 1 :]).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", metavar="COMMIT", help="also time that commit, in turns")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--images", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.images:  # One repeat, in a process of its own.
        print(milliseconds_per_round(options.images))
        return
    with scratch() as folder:
        images = write_generated_images(folder / "data.npz")
        roots = {"The working tree": ROOT}
        if options.beside:
            roots[f"Commit {options.beside}"] = checked_out(options.beside, folder / "earlier")
        times: dict[str, list[float]] = {name: [] for name in roots}
        command = [sys.executable, "-m", "benchmarks.host", "--images", str(images)]
        for _ in range(options.repeats):
            for name, root in roots.items():
                times[name].append(json.loads(subprocess.check_output(command, cwd=root)))
    for name, own in times.items():
        print(f"{name}: {median(own):.1f} ms a round ({min(own):.1f} to {max(own):.1f})")
    print(f"The target is under {TARGET_MILLISECONDS} ms.")


if __name__ == "__main__":
    main()
