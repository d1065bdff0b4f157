"""A run from its request to its summary: the server loop, evaluation, the display and trackers."""

__all__: list[str] = []
