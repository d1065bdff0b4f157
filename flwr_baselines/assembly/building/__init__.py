"""From each section of a config to the object that it describes."""

__all__: list[str] = []
