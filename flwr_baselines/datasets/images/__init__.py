"""Reads images: the benchmark datasets, a user's folders, and single image files."""

__all__: list[str] = []
