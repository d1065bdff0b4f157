"""Images: the benchmarks, a user's folders, and how image files are decoded."""

__all__: list[str] = []
