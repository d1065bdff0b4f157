"""Reading the promises that a class makes about its own hooks, such as `replayable = True`.

A promise is not inherited. A subclass must make it again, because its new code may break it.
"""

from collections.abc import Iterable


def declares(kind: type, promise: str) -> bool:
    """Whether the class itself makes that promise."""
    return bool(vars(kind).get(promise))


def author_of(kind: type, hook: str) -> type:
    """The class whose version of that hook an instance of `kind` runs."""
    return next(base for base in kind.__mro__ if hook in vars(base))


def first_unpromised(
    kind: type, hooks: Iterable[str], promise: str, trusted: Iterable[type] = ()
) -> tuple[type, str] | None:
    """Find the first hook whose defining class is not trusted and has not made the promise.

    Returns:
        That class and the hook's name, or None if there is no such hook.
    """
    trusted = tuple(trusted)
    for hook in hooks:
        if hasattr(kind, hook):
            author = author_of(kind, hook)
            if author not in trusted and not declares(author, promise):
                return author, hook
    return None
