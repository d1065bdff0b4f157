"""Reads and writes the run folder, so that a run survives being killed at any moment."""

__all__: list[str] = []
