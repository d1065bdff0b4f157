"""A hash of a Python object's code and content that, unlike a pickle, is stable across runs."""

import dis
import hashlib
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

_PLAIN = None | int | float | complex | str | bytes | range


def import_path(value: Any) -> str | None:
    """The `module:name` of a class or function that another process can import, or else None."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(name, str) or module == "__main__" or module not in sys.modules:
        return None
    found: Any = sys.modules[module]
    for part in name.split("."):
        found = getattr(found, part, None)
    return f"{module}:{name}" if found is value else None


class Digest:
    def __init__(self, value: Any, with_settings: bool = True) -> None:
        """Hash `value` and everything that it refers to.

        `with_settings` includes the global dictionaries and objects that a function reads. Without
        it, the digest matches the run folders of releases that did not hash those globals.
        """
        self._with_settings, self.has_settings = with_settings, False
        self.modules: set[str] = set()
        """The modules that the value refers to. Their code is not part of the digest."""
        self._seen: dict[int, Any] = {}
        sha256, waiting = hashlib.sha256(), [value]
        while waiting:
            if isinstance(item := waiting.pop(), _PLAIN):
                sha256.update(item if isinstance(item, bytes) else f"{item!a},".encode())
            elif id(item) not in self._seen or isinstance(item, tuple | frozenset):
                self._seen[id(item)] = item  # Kept, so that no other object takes its id.
                waiting += self._pieces(item)
        self.hex = sha256.hexdigest()

    def _pieces(self, value: Any) -> Iterator[Any]:
        if path := import_path(value):
            self.modules.add(value.__module__)
            yield path
        elif _is_array(value) and not value.dtype.hasobject:
            yield from (value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).digest())
        elif (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            if not torch.nn.parameter.is_lazy(value):
                dense = value.detach().cpu().to_dense()
                yield dense.float().numpy() if dense.dtype is torch.bfloat16 else dense.numpy()
            yield from (str(value.dtype), value.requires_grad)
        # Skip the key of a callable value: torch stores a module's hooks under ids that differ each
        # time.
        elif isinstance(value, Mapping):
            yield from (each for pair in value.items() for each in pair[callable(pair[1]) :])
        elif isinstance(value, list | tuple) or _is_array(value):
            yield from (len(value), *value)
        elif isinstance(value, set | frozenset):
            yield from sorted(value, key=repr)
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_names, value.co_consts)
        elif isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            used = [value.__globals__.get(name) for name in _names(value.__code__)]
            steady = [each for each in used if callable(each) or isinstance(each, _PLAIN | tuple)]
            if self._with_settings:
                read = (value.__globals__.get(name) for name in _globals_read(value.__code__))
                steady += (settings := [each for each in read if _holds_settings(each)])
                self.has_settings |= bool(settings)
            yield from (value.__code__, value.__defaults__, value.__kwdefaults__, cells, steady)
        elif isinstance(value, type):
            own = {k: v for k, v in vars(value).items() if k[0] != "_" or type(v) is FunctionType}
            yield from (value.__name__, value.__bases__, own)
        elif isinstance(value, partial | MethodType | staticmethod | classmethod | property):
            inner = ("func", "args", "keywords", "__func__", "__self__", "fget")
            yield from (getattr(value, name, None) for name in inner)
        elif isinstance(value, ModuleType):
            yield value.__name__
        else:
            own = dict(getattr(value, "__dict__", {}))
            # A `TensorStrategy` gets its weights from the run, so they are not hashed.
            if hasattr(value, "combine"):
                own.pop("weights", None)
            yield from (type(value), own or repr(value).partition(" at 0x")[0])


def _names(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


def _globals_read(code: CodeType) -> list[str]:
    """The globals that the code reads. Unlike `_names`, this leaves out attribute names."""
    steps = dis.get_instructions(code)
    own = [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*own, *(name for each in inner for name in _globals_read(each))]


def _holds_settings(value: Any) -> bool:
    """Whether a global looks like settings rather than, say, a logger or a module.

    Dictionaries, arrays, namespaces and objects of a script's own classes count as settings.
    """
    if callable(value) or isinstance(value, _PLAIN | tuple):
        return False
    is_plain = isinstance(
        value, Mapping | list | set | SimpleNamespace | Namespace | PurePath | Enum
    )
    is_own = is_dataclass(value) or type(value).__module__ == "__main__"
    return is_plain or is_own or hasattr(type(value), "__array__")


def _is_array(value: Any) -> bool:
    """Whether the value is a NumPy array, found without importing NumPy.

    The command line imports NumPy only after it has checked its input.
    """
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))
