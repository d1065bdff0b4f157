"""Whether reading and checking a table takes time in proportion to its rows and its columns."""

import argparse
import time
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet

import flwr_baselines
from benchmarks.watch import scratch
from flwr_baselines.assembly.building.data import DataSource, load_dataset

TARGET_FACTOR = 12


def write_table(folder: Path, rows: int, columns: int) -> dict[str, Path]:
    """Numbers like 4.217, whose point could also group thousands; and a category in every tenth."""
    rng, path = np.random.default_rng(0), folder / f"{rows}x{columns}.csv"
    cells = np.char.mod("%.3f", rng.uniform(1, 9, (rows, columns)))
    cells[:, ::10] = rng.choice(list("abcd"), cells[:, ::10].shape)
    header = ",".join(["target", *(f"x{k}" for k in range(1, columns))])
    np.savetxt(path, cells, "%s", ",", header=header, comments="")
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(path), path.with_suffix(".parquet"))
    return {"CSV": path, "Parquet": path.with_suffix(".parquet")}


def seconds_to_read(path: Path, repeats: int) -> float:
    config = flwr_baselines.load_config(
        {"data": {"name": "table", "root": path, "target": "target"}}
    )
    times = []
    for _ in range(repeats):
        started = time.process_time()
        load_dataset(DataSource.of(config))
        times.append(time.process_time() - started)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--columns", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rows, columns = options.rows, options.columns
    with scratch() as folder:
        shapes = (rows, columns), (10 * rows, columns), (rows, 10 * columns)
        files = [write_table(folder, *shape) for shape in shapes]
        for kind in files[0]:
            base, longer, wider = (seconds_to_read(each[kind], options.repeats) for each in files)
            print(
                f"{kind}, {rows:,} × {columns}: {base:.2f} s. Ten times the rows take "
                f"{longer / base:.1f} times as long, and ten times the columns {wider / base:.1f}."
            )
    print(f"The target is at most {TARGET_FACTOR} times.")


if __name__ == "__main__":
    main()
