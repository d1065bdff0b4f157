"""Tables and figures over run and sweep folders. They read files only, and never import torch."""

__all__: list[str] = []
