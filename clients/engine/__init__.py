"""How local steps run: one client at a time, stacked or in lanes; their precision and kernels."""

__all__: list[str] = []
