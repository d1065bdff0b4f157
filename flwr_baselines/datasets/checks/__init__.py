"""Checks the data after reading, to catch a misreading whatever its cause."""

__all__: list[str] = []
