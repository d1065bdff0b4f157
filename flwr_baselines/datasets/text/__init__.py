"""Turns texts into characters or into a tokenizer's tokens."""

__all__: list[str] = []
