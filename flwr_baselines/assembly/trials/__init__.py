"""Tries the model, the client and the speed options on a few examples, before round 1."""

__all__: list[str] = []
