"""The peak memory of `predict` on tables of 100,000 and of 1,000,000 rows.

python -m benchmarks.predicting
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SIZES = (100_000, 1_000_000)
_NUMBERS, _BLOCK = 12, 10_000
_PROGRAM = [sys.executable, "-m", "flwr_baselines"]


def write_table(path: Path, rows: int) -> None:
    """Block by block: a child's peak counts what this process held when it was started."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        file.write(",".join([*(f"n{k}" for k in range(_NUMBERS)), "ward", "ill"]) + "\n")
        for _ in range(rows // _BLOCK):
            numbers = rng.normal(50, 10, (_BLOCK, _NUMBERS)).round(3)
            ill = np.where(numbers[:, 0] + rng.normal(0, 5, _BLOCK) > 50, "yes", "no")
            cells = np.c_[numbers.astype(str), rng.choice(list("abcde"), _BLOCK), ill]
            file.writelines(",".join(row) + "\n" for row in cells)


def peak_of_predict(folder: Path, rows: int) -> float:
    """In MB."""
    write_table(table := folder / f"{rows}.csv", rows)
    out, started = folder / f"{rows}-predicted.csv", time.monotonic()
    command = [*_PROGRAM, "predict", str(folder / "run"), str(table), "--out", str(out)]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    seconds, peak = time.monotonic() - started, usage.ru_maxrss * 1024 / 1e6
    with out.open() as file:
        if status or sum(1 for _ in file) != rows + 1:
            raise SystemExit(f"predict has not written {rows:,} rows")
    print(f"{rows:>9,} rows: {peak:,.0f} MB, {seconds:.1f} s")
    return peak


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_table((folder := Path(name)) / "train.csv", _BLOCK)
        (config := folder / "config.yaml").write_text(
            "data: {name: table, root: train.csv, target: ill}\n"
            "partition: {kind: iid, clients: 10}\nmodel: mlp\nrounds: 1\nruntime: local\n"
        )
        command = [*_PROGRAM, str(config), "--out", str(folder / "run")]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        small, large = (peak_of_predict(folder, rows) for rows in SIZES)
    print(f"Ten times the rows take {large / small:.2f} times the memory.")


if __name__ == "__main__":
    main()
