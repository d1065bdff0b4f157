"""Reads a user's arrays: an npz file, a torch `Dataset`, or LEAF's JSON files."""

__all__: list[str] = []
