"""Refuses a run whose traits conflict according to the compatibility table."""

from collections.abc import Iterable

from clients.compatibility.table import REFUSED, STAYS_OFF, first_clash
from clients.compatibility.traits import Declaration, Trait
from flwr_baselines.errors import KeyProblem


class RunTraits:
    """The traits of a run's pieces, gathered as they are built."""

    def __init__(self) -> None:
        self._declared: list[Declaration] = []

    def add(self, *groups: Iterable[Declaration]) -> None:
        """Raises `KeyProblem` as soon as two of all the traits so far conflict."""
        for group in groups:
            self._declared += group
        if clash := first_clash(self._declared, REFUSED):
            raise KeyProblem(clash.key, clash.reason)

    def obstacle_to(self, *options: Trait) -> str | None:
        """Returns why a speed option with these traits must stay off, or None if it may be on."""
        wanted = [Declaration(option, "runtime", "it") for option in options]
        clash = first_clash([*wanted, *self._declared], STAYS_OFF)
        return clash.reason if clash else None
