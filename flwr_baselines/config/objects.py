"""Python objects in a config. Each is replaced by a name, so that a config stays plain text.

A class or function that can be imported is named by its import path. Any other object is kept in
this module, under a name that ends in the object's digest. A resume or a sweep can therefore notice
when the object has changed.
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
    """The modules that the object's code comes from."""
    digest: str
    """The digest from when the object was given, or from after its last use. It is renewed after a
    use so that the object's own counters and caches do not count as a change."""
    earlier_name: str
    """The object's name in releases whose digest left out the global settings that it reads."""
    was_used: bool = False


_given: dict[str, _Given] = {}


def named(value: Any, key: str = "") -> Any:
    """Return the value of a dotted key, with each Python object in it replaced by a name."""
    if not _has_objects(value):
        return value
    if isinstance(value, Mapping):
        inner = {k: f"{key}.{k}".lstrip(".") for k in value}
        # A dataset object under `data.train` is stored under `data.name`.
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
    """Wrap a command, to detect changes that the user makes to a given function's globals.

    A function may change its own globals while the command runs. Its digest is renewed afterwards,
    so that such a change is not taken for an edit by the user.

    Raises:
        InputError: If code in `settings` has changed since the settings were loaded.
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
    """The value's `repr`, with each object under the name that earlier releases gave it."""
    return _NAME.sub(lambda m: _given[m[0]].earlier_name if m[0] in _given else m[0], repr(value))


def restored(value: Any) -> Any:
    """Return an argument for a user's class, with each name replaced by its object again."""
    if isinstance(value, dict):
        return {key: restored(item) for key, item in value.items()}
    if isinstance(value, list):
        return [restored(item) for item in value]
    return find(value) if is_given(value) else value


def one_per_client(data: Any) -> bool:
    """Whether `data` is a list with one dataset for each client.

    A list of examples is not: it is a single dataset, as it is to a `DataLoader`.
    """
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
    """Serialise the named objects for the workers that this process starts.

    Classes and functions that a script defines are pickled by value, since workers cannot import
    them.
    """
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
