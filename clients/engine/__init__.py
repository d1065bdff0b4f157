"""How a cohort is trained: one client at a time, in stacks, or side by side in lanes."""

__all__: list[str] = []
