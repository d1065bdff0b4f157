"""Texts, as characters or as a tokenizer's tokens."""

__all__: list[str] = []
