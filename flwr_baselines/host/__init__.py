"""Deals with the process's surroundings: cores, memory, signals, terminal and import path."""

__all__: list[str] = []
