"""The same run as separate processes: over gRPC, or as a Flower app."""

__all__: list[str] = []
