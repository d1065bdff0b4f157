"""Turns a config into an experiment that is built, checked and ready to run."""

__all__: list[str] = []
