"""From YAML, flags and dictionaries to a validated config. Nothing here imports torch."""

__all__: list[str] = []
