"""Refusing, before any training, a config whose parts do not work together."""

__all__: list[str] = []
