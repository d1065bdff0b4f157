"""Readers that turn files into a `Dataset`, decoded once and cached."""

__all__: list[str] = []
