"""The two ways in which a command fails with a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input, found before any training. The command line exits with 2."""


class RunError(RuntimeError):
    """The run cannot go on; its last checkpoint stays. The command line exits with 1."""


class Diverged(RunError):
    """The weights are no longer finite. Trying again would end the same way."""

    round = 0


class KeyProblem(InputError):
    """A fault at a dotted config key. Whoever knows where the key was set adds that."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """The likely fix for a word that is not among the choices."""
    known = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"did you mean {known[close[0]]}?"
    return f"choose from {', '.join(known.values())}" if known else "there are none"
