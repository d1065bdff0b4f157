"""Compiles the Triton kernels for real GPUs, which needs none, and prints what each uses."""

import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from clients.steps.kernels import group_norm, sgd

SINGLE = {"weight", "bias", "moments", "by_example", "velocity", "rate"}
NUMBERS = {"eps": "fp32", "decay": "fp32", "momentum": "fp32", "count": "i32"}


def resources(kernel, capability, num_warps=4, **constants):
    types = {
        name: "constexpr"
        if name in constants
        else NUMBERS.get(name, "*fp32" if name in SINGLE else "*bf16")
        for name in kernel.arg_names
    }
    aligned = [i for i, kind in enumerate(types.values()) if kind[0] == "*" or kind == "i32"]
    source = ASTSource(kernel, types, constants, {(i,): [["tt.divisibility", 16]] for i in aligned})
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": num_warps})
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return subprocess.check_output(command, text=True).strip().splitlines()[-1]


def cases():
    # ResNet-18's first and last stage; and an odd size, without shortcut or ReLU.
    for shape in ((20, 64, 32, 32), (20, 512, 4, 4)):
        form = group_norm.geometry(torch.Size(shape), 2)
        yield group_norm._forward, form | {"RELU": True}
        yield group_norm._backward, form
    odd = group_norm.geometry(torch.Size((3, 48, 14, 7)), 2)
    yield group_norm._forward, odd | {"RELU": False, "shortcut": None}
    yield group_norm._backward, odd | {"gate": None, "of_shortcut": None}
    yield sgd._step, {"BLOCK": sgd._BLOCK}
    yield sgd._step, {"BLOCK": sgd._BLOCK, "velocity": None}


if __name__ == "__main__":
    for capability in (80, 90):
        for kernel, constants in cases():
            print(f"sm_{capability}", kernel.__name__, resources(kernel, capability, **constants))
