"""The built-in networks. Each takes its classes, channels and image size from the data."""

__all__: list[str] = []
