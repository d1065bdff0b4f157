"""The speed options of an engine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SpeedOptions:
    """The `runtime` keys of these names, as decided for this model and hardware."""

    batch_clients: int = 1
    precision: str = "float32"
    compile: bool = False
    cuda_graphs: bool = False
    conv_kernel: bool = False
    gpu_kernels: bool = False
    fused_adam: bool = False
    """Whether to use the fused Adam, which a CUDA graph can record. `runtime.fast` turns it on."""
    device_noise: bool = False
    """Whether a GPU draws privacy's noise itself. `runtime.fast` turns it on in a simulation."""
    lanes: int = 0
    tf32: bool = False
    deterministic: bool = True


CHANGE_NO_BIT = ("lanes", "cuda_graphs")
