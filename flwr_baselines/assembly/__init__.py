"""Each section of a config, turned into the object that it describes."""

__all__: list[str] = []
