"""The server's side of compression, privacy and secure aggregation, which wrap any method."""

__all__: list[str] = []
