"""What the transforms cost: time on ResNet-18's vectors beside a round's, and waits for a device.

Without a GPU, replays are left out while the waits are counted.
"""

import argparse
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from statistics import median
from typing import Any

import torch

import flwr_baselines
from benchmarks.host import without_replays
from benchmarks.operations import steady_round
from benchmarks.watch import scratch
from benchmarks.workloads import write_generated_images
from clients import Update
from clients.protocol import Assignment
from clients.vector import Vector
from flwr_baselines import registry
from flwr_baselines.assembly.experiment import assemble
from strategies.connection import Connection
from strategies.round import run_round
from strategies.transforms.secure_sum import SecureSum

_PRIVATE = {"clip": 0.4, "noise_multiplier": 1.1}
_SECTIONS: dict[str, dict[str, Any]] = {
    "none": {},
    "privacy": {"privacy": _PRIVATE},
    "adaptive privacy": {"privacy": _PRIVATE | {"clip_quantile": 0.5}},
    **{name: {"compression.up": name} for name in registry.COMPRESSORS},
    "topk, down": {"compression.down": "topk"},
    **{name: {"attack": {"name": name, "share": 0.5}} for name in registry.ATTACKS},
}


class _Trained:
    """Clients whose updates are ready, whoever is drawn."""

    def __init__(self, updates: Iterator[Update]) -> None:
        self._updates = updates

    def can_stack(self, assignments: object) -> bool:
        return False

    def train(self, assignments: object, in_stacks: bool) -> Iterator[Update]:
        return self._updates

    def train_into_sum(self, assignments: Sequence[Assignment], total: SecureSum) -> Iterator[Any]:
        return iter(total.add_unmasked(assignments, self._updates))

    def receive(self, replies: Iterable[Update]) -> Iterator[Update]:
        return iter(replies)


def server_seconds(config: flwr_baselines.Config) -> float:
    """From a cohort's trained models to the next global one."""
    server = (experiment := assemble(config, torch.device("cpu"))).server
    sizes = [len(share.train) for share in experiment.partition.clients]
    server.start(Connection([], sizes, poll=lambda asked: {}, ask=lambda asked: ()))
    cohort, seconds = range(config.clients_per_round), []
    trained = Vector.of(server.strategy.weights).map(lambda w: w + 1e-3 * torch.randn_like(w))
    for server_round in range(1, 6):
        updates = (Update(k, trained, sizes[k]) for k in cohort)
        started = time.perf_counter()
        run_round(server, _Trained(updates), server_round)
        seconds.append(time.perf_counter() - started)
    return median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["time", "waits"])
    parser.add_argument("--sections", nargs="+", default=list(_SECTIONS), choices=_SECTIONS)
    only, names = (options := parser.parse_args()).only, options.sections
    with scratch() as folder:
        data = {"name": "npz", "root": write_generated_images(folder / "data.npz")}
        base = flwr_baselines.load_config("fedadam", {"data": data, "evaluation.every": 0})
        if only != "waits":
            _time(flwr_baselines.load_config(base, {"runtime.device": "cpu"}))
        with nullcontext() if torch.cuda.is_available() else without_replays():
            for name in names if only != "time" else ():
                small = _SECTIONS[name] | {"model": "lenet", "runtime.lanes": 2}
                waits = [
                    steady_round(flwr_baselines.load_config(base, small | {"clients_per_round": n}))
                    for n in (10, 20)
                ]
                print(f"{name}: {waits[0].waits} waits with 10 clients, {waits[1].waits} with 20")


def _time(config: flwr_baselines.Config) -> None:
    lines: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as out:
        quick = {"rounds": 3, "runtime.batch_clients": "auto", "partition.holdout": 0.1}
        flwr_baselines.run(config, out, overrides=quick, progress=False, on_round=lines.append)
    whole = min(line["seconds"] for line in lines)
    torch.set_num_threads(1)
    plain, private = (
        server_seconds(flwr_baselines.load_config(config, _SECTIONS[name]))
        for name in ("none", "privacy")
    )
    print(
        f"The server takes {plain:.2f} s, and {private:.2f} s with clipping and noise. That adds "
        f"{(private - plain) / whole:.1%} to a round of {whole:.1f} s."
    )


if __name__ == "__main__":
    main()
