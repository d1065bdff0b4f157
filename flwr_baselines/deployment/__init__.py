"""Runs an experiment with the server and the sites as separate processes, over gRPC or Flower."""

__all__: list[str] = []
