"""One client's local training: loading its weights, its steps, and their kernels."""

__all__: list[str] = []
