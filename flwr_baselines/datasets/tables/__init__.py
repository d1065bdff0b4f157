"""Reads tables: from files to cells, then to columns, then to records. It needs pyarrow."""

__all__: list[str] = []
