"""Compiling a kernel for this processor on first use, and calling it."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from clients.faults import NoKernel

REAL = {torch.float32: "float", torch.float64: "double"}


@cache
def build(name: str, **constants: object) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    options = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    # The kernels are vectorised by hand. GCC's own attempt pushes the sums out of the registers.
    options += ["-fno-tree-vectorize"]
    options += [f"-D{constant}={value}" for constant, value in constants.items()]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source, library = Path(__file__).with_name(f"{name}.c"), str(Path(folder, f"{name}.so"))
        try:
            command = [*compiler, *options, "-o", library, str(source)]
            subprocess.run(command, check=True, capture_output=True, text=True)
            return ctypes.CDLL(library)
        except subprocess.CalledProcessError as error:
            raise NoKernel(f"{compiler[0]} cannot build the kernel: {error.stderr}") from None
        except OSError as error:
            raise NoKernel(f"it needs a C compiler, GCC or Clang ({error})") from None


def call(function: Any, sizes: tuple[int, ...], *tensors: Tensor | None) -> None:
    """A kernel takes sizes, then dense arrays, and returns 1 if memory ran out."""
    pointers = (ctypes.c_void_p(t if t is None else t.data_ptr()) for t in tensors)
    if function(*map(ctypes.c_long, sizes), *pointers):
        raise MemoryError


def channels_innermost(maps: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """K clients' maps, B × (K·C) × H × W, and weights, K × O × C × h × w, in the kernels' order."""
    clients, _, channels = weight.shape[:3]
    if maps.ndim != 4 or maps.shape[1] != clients * channels or not (maps.is_cpu and weight.is_cpu):
        raise ValueError(f"weights {list(weight.shape)} cannot take {list(maps.shape)} on the CPU")
    return (
        maps.to(weight.dtype).permute(0, 2, 3, 1).contiguous(),
        weight.permute(0, 1, 3, 4, 2).contiguous(),
    )
