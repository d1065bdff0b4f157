"""Builds the object that each section of a config describes."""

__all__: list[str] = []
