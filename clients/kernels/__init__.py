"""CPU kernels for convolutions, in C: what `runtime.conv_kernel` switches on."""

__all__: list[str] = []
