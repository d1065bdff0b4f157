"""Matplotlib figures, drawn without a display."""

__all__: list[str] = []
