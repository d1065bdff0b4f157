"""Chooses the cores and GPUs to use, and sets every process up to compute the same results."""

import ctypes
import os
import platform
import random
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import torch

from flwr_baselines.assembly.building import numerics
from flwr_baselines.config.schema import RuntimeConfig
from flwr_baselines.errors import KeyProblem
from flwr_baselines.host.resources import usable_cores

WORKERS_PER_GPU = 4
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def choose_devices(wanted: str) -> list[torch.device]:
    """The devices to spread the workers over. The server takes the first."""
    if wanted != "cpu":
        _prepare_for_cuda()
    present = torch.cuda.device_count() if wanted != "cpu" and torch.cuda.is_available() else 0
    if wanted == "cpu" or (wanted == "auto" and not present):
        return [torch.device("cpu")]
    chosen = [int(wanted[5:])] if ":" in wanted else list(range(max(present, 1)))
    if chosen[-1] >= present:
        raise KeyProblem(
            "runtime.device", f"{wanted} does not exist: PyTorch sees {present} GPUs; use auto"
        )
    for index in chosen:
        _require_kernels(index)
    return [torch.device("cuda", index) for index in chosen]


def uses_ray(config: RuntimeConfig) -> bool:
    if config.engine != "auto":
        return config.engine == "ray"
    if config.address is not None or config.workers != "auto":
        return True
    return [device.type for device in choose_devices(config.device)] != ["cuda"]


def place_workers(
    config: RuntimeConfig, devices: list[torch.device], cohort: int, cores: int
) -> list[torch.device]:
    """The device of each worker."""
    if config.workers == "auto":
        each = WORKERS_PER_GPU if config.engine == "ray" else 1
        per_gpu = [each * len(devices)] if devices[0].type == "cuda" else []
        count = max(min(cores // config.threads, cohort, *per_gpu), 1)
    elif (count := config.workers) > cores:
        raise KeyProblem("runtime.workers", f"{count} is more than the {cores} cores at hand")
    return [devices[index % len(devices)] for index in range(count)]


def _prepare_for_cuda() -> None:
    """Sets the environment variables that CUDA reads once, at its first use."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # By default all streams share eight queues, and lanes in one queue wait for each other.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


def _require_kernels(index: int) -> None:
    """Refuses a GPU for which this build of torch has no kernels.

    Machine code runs on later GPUs of its own generation, and PTX on all later GPUs.
    """
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    with warnings.catch_warnings(action="ignore"):  # Hide PyTorch's own warning about this.
        own = torch.cuda.get_device_capability(index)
    if built and not any(
        (int(major), int(minor)) <= own and (kind == "compute" or int(major) == own[0])
        for kind, major, minor in built
    ):
        raise KeyProblem(
            "runtime.device",
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
            f"(sm_{own[0]}{own[1]}), only for {', '.join(torch.cuda.get_arch_list())}; install a "
            "build for this GPU from pytorch.org, or choose cpu",
        )


def keep_freed_memory() -> None:
    """Tells glibc to keep freed memory for reuse.

    By default glibc returns each step's activations to the kernel, and the next step has to page
    them in again.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # A higher threshold would also keep a ResNet's flat vectors: 700 MB for a gain of 1%.
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**29)


def compute_alike(threads: int, device: torch.device) -> None:
    """Sets the thread count, allocator and current GPU. Call it in each thread that computes.

    A GPU's TF32 and determinism switches depend on the model, so they are set with the engine.
    """
    torch.set_num_threads(threads)
    keep_freed_memory()
    if device.type == "cuda":
        _prepare_for_cuda()
        torch.cuda.set_device(device)  # Triton launches on the current device.


@contextmanager
def own_device(config: RuntimeConfig) -> Iterator[torch.device]:
    """Yields this process's device, set up by `compute_alike`.

    The caller's settings and random generators are restored afterwards.
    """
    device = choose_devices(config.device)[0]
    gpus = [device] if device.type == "cuda" else []
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(numerics.restored(device))
        for gpu in gpus:
            stack.enter_context(torch.cuda.device(gpu))
        compute_alike(config.threads, device)
        with torch.random.fork_rng(gpus), torch.enable_grad():
            yield device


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
