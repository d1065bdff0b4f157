"""Which features combine: the traits that features have, and the one table of their conflicts."""

__all__: list[str] = []
