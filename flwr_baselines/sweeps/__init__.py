"""Many runs from one file: seeds × variants × a grid, with a search over the keys under `tune`."""

__all__: list[str] = []
