"""Matplotlib figures, drawn without a display."""
