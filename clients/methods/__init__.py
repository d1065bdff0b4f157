"""The client halves of methods, under the same file names as in `strategies/methods`."""

__all__: list[str] = []
