"""Refuses a config whose parts do not work together, before any training."""

__all__: list[str] = []
