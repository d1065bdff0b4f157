"""The version, apart from `__init__.py` so that any module can import it."""

VERSION = "0.3.0"
