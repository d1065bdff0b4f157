"""Our own kernels, and the layers that they stand in for: in C for a CPU, in Triton for a GPU."""

__all__: list[str] = []
