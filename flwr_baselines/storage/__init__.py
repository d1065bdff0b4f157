"""The run folder: what a run writes, and how it survives a kill at any moment."""

__all__: list[str] = []
