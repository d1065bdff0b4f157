"""What a client does to its update between training and sending, under any method."""

__all__: list[str] = []
