"""The table recipes beside scikit-learn on the same split; and what loading a large one costs."""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import root_mean_squared_error

import flwr_baselines
from benchmarks.watch import scratch
from flwr_baselines.assembly.building.data import DataSource, load_dataset


def beside_pooled(recipe: str, folder: Path, overrides: dict[str, Any]) -> None:
    """The pooled model gets the very rows that the clients train on."""
    config = flwr_baselines.load_config(recipe, overrides | {"runtime": "local"})
    summary = flwr_baselines.run(config, out := folder / recipe, progress=False)
    dataset = load_dataset(DataSource.of(config))
    shares = json.loads((out / "partition.json").read_bytes())["clients"]
    rows, arrays = [row for share in shares for row in share["train"]], dataset.arrays
    training, test = (arrays["x_train"][rows], arrays["y_train"][rows]), arrays["y_test"]
    if dataset.encoding and dataset.encoding.target_scales:
        predicted = LinearRegression().fit(*training).predict(arrays["x_test"])
        error = root_mean_squared_error(test, predicted) * dataset.encoding.target_scales[0][1]
        print(f"{recipe}: RMSE {summary['test_rmse']:.3f}, least squares {error:.3f}")
        return
    pooled = LogisticRegression().fit(*training).score(arrays["x_test"], test)
    alone = flwr_baselines.run(
        config, folder / "alone", overrides={"strategy": "local_only"}, progress=False
    )
    print(
        f"{recipe}: FedAvg {summary['test_accuracy']:.1%}, pooled logistic {pooled:.1%}, "
        f"local_only {alone['personal_test_accuracy']:.1%}, on {len(test)} test rows"
    )


def write_table(path: Path, rows: int, digits: int) -> None:
    """An owner, a category, twelve numbers and a class."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        print("site", "ward", *(f"x{k}" for k in range(12)), "ill", sep=",", file=file)
        for start in range(0, rows, 10_000):
            for k, numbers in enumerate(
                rng.uniform(0, 100, (min(10_000, rows - start), 12)).tolist()
            ):
                cells = (f"{number:.{digits}f}" for number in numbers)
                print(f"site{k % 50}", "abcd"[k % 4], *cells, k % 3 % 2, sep=",", file=file)


def load(path: str) -> None:
    """In a process of its own, and counted from after the imports."""
    import flwr_baselines.datasets.tables.files
    import flwr_baselines.datasets.tables.roles

    data = {"name": "table", "root": path, "target": "ill", "owner": "site"}
    source = DataSource.of(flwr_baselines.load_config({"data": data}))
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    rows = len(load_dataset(source).labels)
    seconds, size = time.perf_counter() - started, Path(path).stat().st_size
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"{rows:,} rows, {size / 1e6:.0f} MB: {seconds:.1f} s, {peak / size:.1f} times its size")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heart", help="heart.csv; without it, only loading is measured")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--load", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.load:
        return load(options.load)
    with scratch() as folder:
        for recipe in ("heart", "heart-rate") if options.heart else ():
            beside_pooled(recipe, folder, {"data.root": options.heart})
        for digits in (0, 6) if options.rows else ():
            write_table(path := folder / "large.csv", options.rows, digits)
            subprocess.run([sys.executable, "-m", "benchmarks.tables", "--load", path], check=True)


if __name__ == "__main__":
    main()
