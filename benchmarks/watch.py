"""Running a program apart from the network, and watching the memory of all its processes."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import psutil

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Watched:
    output: str
    started: float
    memory: list[tuple[float, int]]
    """The time, and the bytes of PSS summed over the program's processes."""

    @property
    def peak_megabytes(self) -> float:
        return max(size for _, size in self.memory) / 1e6


@contextmanager
def quiet_environment() -> Iterator[dict[str, str]]:
    """One thread a process; and Flower and Ray, as a peer starts them, keep to this machine."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            **os.environ,
            "HOME": home,
            # The cache of decoded data stays where it is, although HOME does not.
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }


def watch(arguments: Sequence[object], every: float, **variables: str) -> Watched:
    """`python ARGUMENTS`. A look at the memory costs some milliseconds, so `every` is a trade."""
    command = [sys.executable, *map(str, arguments)]
    with quiet_environment() as environment, tempfile.TemporaryFile("w+") as log:
        started, memory = time.time(), []
        environment |= variables
        with psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log) as process:
            while process.poll() is None:
                memory.append((time.time(), pss(process)))
                with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                    process.wait(every)
        log.seek(0)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{log.read()}")
        return Watched(log.read(), started, memory)


def pss(root: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder for generated data. It is also the cache meanwhile, so nothing is left behind."""
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.dict(os.environ, FLWR_BASELINES_CACHE=folder),
    ):
        yield Path(folder)


def checked_out(commit: str, folder: Path) -> Path:
    """That commit's files, with the present benchmarks in place of its own."""
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    shutil.copytree(ROOT / "benchmarks", folder / "benchmarks", dirs_exist_ok=True)
    return folder
