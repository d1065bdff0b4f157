"""What a narrow client saves, and the memory of many clients in a ring.

python -m benchmarks.unlike
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import flwr_baselines
from clients.protocol import Update, bytes_in
from flwr_baselines.assembly.experiment import assemble


def random_images(file: Path, count: int) -> dict[str, object]:
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8), np.arange(count) % 10
    np.savez(file, x_train=x, y_train=y, x_test=255 - x[:20], y_test=y[:20])
    return {"name": "npz", "root": str(file), "augment": False}


def narrow_client(folder: Path) -> None:
    """A whole local round of ten steps, with the two widths in turn."""
    config = {
        "clients_per_round": 2,
        "data": random_images(folder / "narrow.npz", 1280),
        "partition": {"kind": "iid", "clients": 2, "holdout": 0},
        "model": {"name": "resnet20", "widths": [1, 0.25]},
        "strategy": "heterofl",
        "client": {"batch_size": 64},
    }
    torch.set_num_threads(1)
    made = assemble(flwr_baselines.load_config(config), torch.device("cpu"))
    made.strategy.start(None)
    seconds: list[list[float]] = [[], []]
    sent = [0, 0]
    for each in made.strategy.plan(1) * 6:
        started = time.perf_counter()
        update, _ = made.engine.train_alone(each.instruction, (each.client_id, {}))
        seconds[each.client_id].append(time.perf_counter() - started)
        assert isinstance(update, Update)
        sent[each.client_id] = bytes_in(update, made.network.layout)
    wide, narrow = (statistics.median(own[1:]) for own in seconds)
    print(f"resnet20 at width 0.25: {sent[1] / sent[0]:.1%} of {sent[0]:,} bytes")
    print(f"a round at batch 64: {narrow:.2f} s against {wide:.2f} s, or {narrow / wide:.0%}")


def ring(clients: int, folder: Path) -> None:
    config = {
        "rounds": 2,
        "clients_per_round": clients,
        "data": random_images(folder / "ring.npz", 4000),
        "partition": {"kind": "iid", "clients": clients, "keep": clients / 1000, "min_samples": 1},
        "model": {"name": "mlp", "width": 1},
        "strategy": "dfedavg",
        "runtime": {"engine": "local", "device": "cpu"},
    }
    flwr_baselines.run(
        config, folder / "run", overrides={"partition.holdout": 0.25}, progress=False
    )
    models = clients * (folder / "run/model.safetensors").stat().st_size
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"a ring of {clients:,}: {peak / 1e6:,.0f} MB at the peak, {models / 1e6:,.0f} MB of models"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ring", type=int, help="Only a ring of so many clients, up to 1,000.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.ring:
            ring(options.ring, Path(scratch))
            return
        for clients in (10, 1000):
            subprocess.run(
                [sys.executable, "-m", __spec__.name, "--ring", str(clients)], check=True
            )
        narrow_client(Path(scratch))


if __name__ == "__main__":
    main()
