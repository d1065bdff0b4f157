"""The key `topology`: who exchanges models with whom."""

from typing import Annotated, Any

from pydantic import Field

from flwr_baselines.config import fields, values
from flwr_baselines.errors import KeyProblem, suggest

_KEYS: dict[str, dict[str, Any]] = {
    "ring": {},
    "complete": {},
    "random": {"degree": Annotated[int, Field(ge=0, le=10**6)]},
    "tree": {"groups": fields.Count},
    "file": {"file": fields.File},
}
NAMES = [name for name in _KEYS if name != "file"]


def checked_topology(value: Any) -> str | dict[str, Any] | None:
    """A name, a section with `name` and its keys, or the path of a file of edges."""
    if value is None or str(value).lower() in ("none", "star"):
        return None
    if not isinstance(value, dict):
        is_path = any(mark in str(value) for mark in "./\\")
        return values.path(value) if is_path else values.Choice(NAMES)(value)
    given = dict(value)
    name = values.Choice(list(_KEYS))(given.pop("name", "file" if "file" in given else None))
    for key, each in given.items():
        if key not in _KEYS[name]:
            raise KeyProblem(key, f"{name} takes no such key; {suggest(key, _KEYS[name])}")
        try:
            given[key] = values.read_as(_KEYS[name][key], each)
        except ValueError as error:
            raise KeyProblem(key, str(error)) from None
    if name == "file" and "file" not in given:
        raise KeyProblem("file", "is missing")
    return str(given["file"]) if name == "file" else {"name": name, **given}
