"""Python objects in a config. Each is replaced by a name, so that a config stays plain text.

A class or function that can be imported has its own. Anything else is kept here, under a name that
ends in a digest of it, so that a resume and a sweep notice when it has changed.
"""

import os
import pickle
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from flwr_baselines.config.digest import Digest, import_path
from flwr_baselines.errors import InputError

MODULE = "__given__"

_NAME = re.compile(rf"{MODULE}:(\w+)_[0-9a-f]{{8}}\b")
_TAKES_A_NAME = re.compile(
    r"(data(\.augment)?|task|model(\.per_client)?|client|evaluation\.metrics|partition(\.kind)?"
    r"|transforms|attack|compression(\.(up|down))?"
    r"|strategy(\.(sampler|filter|weighting|optimizer|strategy))*)(\.name)?"
)
HOLDS_DATA = re.compile(r"data(\.(name|train|val|test))?")


@dataclass
class _Given:
    value: Any
    modules: frozenset[str]
    """Those that its code comes from."""
    digest: str
    """When it was given, or after its last use: what it has counted or cached is no change."""
    earlier_name: str
    """By the digest of the releases that left out the dictionaries and objects that it reads."""
    was_used: bool = False


_given: dict[str, _Given] = {}


def named(value: Any, key: str = "") -> Any:
    """The value of that dotted key, with names in place of the objects in it."""
    if not _has_objects(value):
        return value
    if isinstance(value, Mapping):
        inner = {k: f"{key}.{k}".lstrip(".") for k in value}
        # A dataset under `train` is what a name stands for elsewhere.
        renamed = {k: k.replace("train", "name") for k in value if inner[k] == "data.train"}
        return {renamed.get(k, k): named(item, inner[k]) for k, item in value.items()}
    if isinstance(value, list | tuple) and not HOLDS_DATA.fullmatch(key):
        return [named(item, key) for item in value]
    return (_TAKES_A_NAME.fullmatch(key) and import_path(value)) or _keep(value)


def is_given(name: Any) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def at_hand(name: Any) -> bool:
    return is_given(name) and name in _given


def find(name: str) -> Any:
    require_at_hand({"the config": name})
    _given[name].was_used = True
    return _given[name].value


@contextmanager
def in_use(settings: Mapping[str, Any]) -> Iterator[None]:
    """Around a command. It tells what a function does to its globals from what its user does.

    Raises:
        InputError: If code in those settings has been edited since they were loaded.
    """
    for key, value in settings.items():
        for kept in (_given[name] for name in names_in(value) if name in _given):
            if _is_code(kept.value) and Digest(kept.value).hex != kept.digest:
                raise InputError(
                    f"{key}: a global that {without_digests(value)} reads has changed since this "
                    "config was made; make the config again, or give the object anew"
                )
    try:
        yield
    finally:
        for kept in _given.values():
            if kept.was_used and _is_code(kept.value):
                kept.digest, kept.was_used = Digest(kept.value).hex, False


def as_named_earlier(value: Any) -> str:
    """Its `repr`, with the names that a run from an earlier release has for its objects."""
    return _NAME.sub(lambda m: _given[m[0]].earlier_name if m[0] in _given else m[0], repr(value))


def restored(value: Any) -> Any:
    """An argument for a user's class, with its objects in it again."""
    if isinstance(value, dict):
        return {key: restored(item) for key, item in value.items()}
    if isinstance(value, list):
        return [restored(item) for item in value]
    return find(value) if is_given(value) else value


def one_per_client(data: Any) -> bool:
    """A list of examples is itself a dataset, as it is to a `DataLoader`."""
    return isinstance(data, list | tuple) and not any(isinstance(d, tuple | dict) for d in data)


def names_in(value: Any) -> list[str]:
    return [found[0] for found in _NAME.finditer(repr(value))]


def without_digests(value: Any) -> str:
    return _NAME.sub(r"\1", repr(value))


def modules_of(name: str) -> frozenset[str]:
    return _given[name].modules if name in _given else frozenset()


def require_at_hand(settings: Mapping[str, Any]) -> None:
    lacking = {k: n for k, value in settings.items() for n in names_in(value) if n not in _given}
    if lacking:
        each = ", ".join(f"{key} ({without_digests(name)[1:-1]})" for key, name in lacking.items())
        raise InputError(
            f"this run was given Python objects, which a run folder does not hold: {each}. Call "
            "flwr_baselines.run again with the same objects, the same `out` and resume=True; "
            "`resume` and `evaluate` take them as `overrides`"
        )


def pickled(names: Iterable[str]) -> bytes:
    """For the workers that this process starts. What a script defines goes by value."""
    if not (own := {name: _given[name] for name in names if name in _given}):
        return b""
    import ray.cloudpickle

    try:
        raw: bytes = ray.cloudpickle.dumps(own)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{without_digests(list(own))} cannot be sent to other processes ({error}); "
            "set runtime.engine to local"
        ) from None
    return raw


def adopt(raw: bytes) -> None:
    _given.update(pickle.loads(raw) if raw else {})


def _has_objects(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_objects, value.values() if isinstance(value, Mapping) else value))
    plain = isinstance(value, None | int | float | str | os.PathLike)
    return not plain and getattr(value, "ndim", None) != 0


def _is_code(value: Any) -> bool:
    return hasattr(value, "__qualname__")


def _keep(value: Any) -> str:
    digest = Digest(value)
    for name, kept in _given.items():
        if _is_code(value) and kept.value is value and kept.digest == digest.hex:
            return name
    label = re.sub(r"\W", "", getattr(value if _is_code(value) else type(value), "__name__", ""))
    prefix = f"{MODULE}:{label or 'object'}_"
    earlier = Digest(value, with_settings=False) if digest.has_settings else digest
    modules = frozenset(digest.modules & sys.modules.keys())
    name = prefix + digest.hex[:8]
    _given[name] = _Given(value, modules, digest.hex, prefix + earlier.hex[:8])
    return name
