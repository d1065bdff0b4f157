"""A trained model that stands alone: its preprocessing, its network, and what its outputs mean."""

__all__: list[str] = []
