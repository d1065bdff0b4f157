"""What all readers share: the decoded dataset, its encoding, the cache and downloads."""

__all__: list[str] = []
