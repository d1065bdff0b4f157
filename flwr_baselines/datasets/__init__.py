"""Readers that turn files into a `Dataset` of byte images, decoded once and cached."""

__all__: list[str] = []
