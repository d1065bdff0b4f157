"""The two ways in which a command fails with a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """The config, the data or an argument is invalid.

    A run raises this error before any training. The command line prints the message and exits with
    status 2.
    """


class RunError(RuntimeError):
    """A run, a sweep or an export has started but cannot be completed.

    A run keeps its last checkpoint, so it can be resumed once the cause is fixed. The command line
    prints the message and exits with status 1.
    """


class Diverged(RunError):
    """Training has produced weights that are NaN or infinite.

    Trying again with the same config would end the same way. Lower `client.lr` or `strategy.lr`, or
    set `client.clip_norm`.

    Attributes:
        round: The round in which the run diverged.
    """

    round = 0


class KeyProblem(InputError):
    """An error in the value of a dotted config key.

    A caller that knows where the key was set adds that place to the message.
    """

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key, self.problem = key, problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


def suggest(word: str, choices: Iterable[str]) -> str:
    """A hint for a word that is not among the choices: the closest match, or all the choices."""
    known = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"did you mean {known[close[0]]}?"
    return f"choose from {', '.join(known.values())}" if known else "there are none"
