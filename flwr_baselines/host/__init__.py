"""What a process has and must mind: cores, memory, signals, its terminal and its import path."""

__all__: list[str] = []
