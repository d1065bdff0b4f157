"""Checks on what was read. They catch a misread whatever its cause."""

__all__: list[str] = []
