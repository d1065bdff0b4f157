"""A small convolution and the 2×2 max pooling behind it, as one CPU kernel.

oneDNN reaches a fraction of its speed with a few channels, and its backward pass
multiplies the zeros that pooling and ReLU leave in seven of eight places. conv_pool.c skips them.
It is compiled on first use for the layer's shape and this processor, in under a second.
"""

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
from torch.autograd.function import once_differentiable

_REAL = {torch.float32: "float", torch.float64: "double"}


class NoKernel(RuntimeError):
    """The kernel cannot be built on this machine."""


def conv_pool(
    maps: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, ...]
) -> Tensor:
    """For K clients: `maps` is B × (K·C) × H × W, `weight` K × O × C × h × w, and `bias` K × O."""
    clients, outputs, channels, rows, columns = weight.shape
    if maps.ndim != 4 or maps.shape[1] != clients * channels or not (maps.is_cpu and weight.is_cpu):
        raise ValueError(f"weights {list(weight.shape)} cannot take {list(maps.shape)} on the CPU")
    height, width = maps.shape[2:]
    size = (height + 2 * padding[0] - rows + 1) // 2, (width + 2 * padding[1] - columns + 1) // 2
    if min(size) < 1:
        raise ValueError(f"maps of {height}×{width} are too small for this layer")
    kernel = _build(
        REAL=_REAL[weight.dtype], H=height, W=width, C=channels, O=outputs,
        KH=rows, KW=columns, PH=padding[0], PW=padding[1],
    )  # fmt: skip
    pooled: Tensor = _ConvPool.apply(
        maps.to(weight.dtype).permute(0, 2, 3, 1).contiguous(),
        weight.permute(0, 1, 3, 4, 2).contiguous(),
        None if bias is None else bias.to(weight.dtype).reshape(clients, outputs).contiguous(),
        size,
        kernel,
    )
    return pooled.permute(0, 3, 1, 2)


class _ConvPool(torch.autograd.Function):
    """On dense tensors in the order of conv_pool.c."""

    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor | None, size: Any, kernel: Any
    ) -> Tensor:
        pooled = maps.new_empty((len(maps), *size, weight.shape[:2].numel()))
        winner = torch.empty_like(pooled)  # Room for integers of that width.
        _call(kernel.forward, maps, weight, bias, pooled, winner)
        ctx.save_for_backward(maps, weight, winner)
        ctx.kernel = kernel
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_pooled: Tensor) -> Any:
        maps, weight, winner = ctx.saved_tensors
        of_pooled = of_pooled.contiguous()
        of_maps = torch.empty_like(maps) if ctx.needs_input_grad[0] else None
        of_weight = torch.empty_like(weight)
        _call(ctx.kernel.backward, maps, weight, winner, of_pooled, of_maps, of_weight)
        of_bias = (
            of_pooled.sum((0, 1, 2)).view(len(weight), -1) if ctx.needs_input_grad[2] else None
        )
        return of_maps, of_weight, of_bias, None, None


def _call(function: Any, maps: Tensor, weight: Tensor, *others: Tensor | None) -> None:
    pointers = (ctypes.c_void_p(t if t is None else t.data_ptr()) for t in (maps, weight, *others))
    if function(ctypes.c_long(len(maps)), ctypes.c_long(len(weight)), *pointers):
        raise MemoryError


@cache
def _build(**constants: object) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    options = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    # It is vectorised already, and GCC's own attempt pushes the sums out of the registers.
    options += ["-fno-tree-vectorize"]
    options += [f"-D{name}={value}" for name, value in constants.items()]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source, library = Path(__file__).with_suffix(".c"), str(Path(folder, "conv_pool.so"))
        try:
            command = [*compiler, *options, "-o", library, str(source)]
            subprocess.run(command, check=True, capture_output=True, text=True)
            return ctypes.CDLL(library)
        except subprocess.CalledProcessError as error:
            raise NoKernel(f"{compiler[0]} cannot build the kernel: {error.stderr}") from None
        except OSError as error:
            raise NoKernel(f"it needs a C compiler, GCC or Clang ({error})") from None
