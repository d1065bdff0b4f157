"""One file for each method: its equations, its server, its settings and its declaration."""

__all__: list[str] = []
