"""The cores and GPUs at hand, and the settings under which every process computes alike."""

import ctypes
import os
import platform
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from flwr_baselines.allowance import usable_cores
from flwr_baselines.config.schema import Config, RuntimeConfig
from flwr_baselines.errors import KeyProblem

WORKERS_PER_GPU = 4
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_devices(wanted: str) -> list[torch.device]:
    """The devices to spread the workers over. The server takes the first."""
    present = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if wanted == "cpu" or (wanted == "auto" and not present):
        return [torch.device("cpu")]
    chosen = [int(wanted[5:])] if ":" in wanted else list(range(max(present, 1)))
    if chosen[-1] >= present:
        raise KeyProblem(
            "runtime.device", f"{wanted} does not exist: PyTorch sees {present} GPUs; use auto"
        )
    return [torch.device("cuda", index) for index in chosen]


def place_workers(
    config: RuntimeConfig, devices: list[torch.device], cohort: int, cores: int
) -> list[torch.device]:
    """The device of each worker."""
    if config.workers == "auto":
        per_gpu = [WORKERS_PER_GPU * len(devices)] if devices[0].type == "cuda" else []
        count = max(min(cores // config.threads, cohort, *per_gpu), 1)
    elif (count := config.workers) > cores:
        raise KeyProblem("runtime.workers", f"{count} is more than the {cores} cores at hand")
    return [devices[index % len(devices)] for index in range(count)]


def keep_freed_memory() -> None:
    """glibc returns each step's activations to the kernel, and the next step faults them in."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)


def compute_alike(threads: int, device: torch.device) -> None:
    torch.set_num_threads(threads)
    keep_freed_memory()
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
        # That mode also fills every new tensor, which nothing here reads before writing.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


@contextmanager
def claimed(config: Config) -> Iterator[torch.device]:
    """This process's device, under `compute_alike`. Settings and generators come back after."""
    try:
        device = choose_devices(config.runtime.device)[0]
    except KeyProblem as problem:
        raise config._origins.locate(problem) from None
    before = torch.get_num_threads(), torch.backends.cudnn.benchmark
    deterministic = torch.are_deterministic_algorithms_enabled()
    generators = random.getstate(), np.random.get_state()
    try:
        compute_alike(config.runtime.threads, device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            yield device
    finally:
        torch.set_num_threads(before[0])
        torch.backends.cudnn.benchmark = before[1]
        if device.type == "cuda":
            torch.use_deterministic_algorithms(deterministic)
        random.setstate(generators[0])
        np.random.set_state(generators[1])


def describe(device: torch.device) -> dict[str, object]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(names, platform.processor()),
        "cores": usable_cores(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "platform": platform.platform(),
    }
