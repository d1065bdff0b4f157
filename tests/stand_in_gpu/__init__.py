"""A stand-in for one GPU, on which the CUDA paths can be tested without one.

    with stand_in_gpu.installed() as refusals:
        flwr_baselines.run(config, overrides={"runtime.device": "cuda"})

Every tensor stays on the CPU, so the results are the CPU's, bit for bit. But the stand-in knows
which tensors claim to be on "cuda:0", and raises wherever CUDA would raise or go wrong silently.

It knows nothing of real kernels, `torch.compile`, the allocator, sparse tensors, a second GPU,
a second process, or speed.
"""

from stand_in_gpu.graphs import Graph
from stand_in_gpu.install import installed

__all__ = ["Graph", "installed"]
