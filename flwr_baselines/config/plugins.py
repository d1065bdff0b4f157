"""Importing what a config names as "module:Thing", and calling it with the config's keys."""

import copy
import hashlib
import importlib
import inspect
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from inspect import Parameter
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType
from typing import Any, get_type_hints

from flwr_baselines import registry
from flwr_baselines.config import objects
from flwr_baselines.config.values import read_as
from flwr_baselines.errors import InputError, KeyProblem, suggest
from flwr_baselines.host import extras
from flwr_baselines.host.shadowing import OWN_PACKAGES

_OURS = [*OWN_PACKAGES, "flwr_baselines"]
_NOTHING_TO_MAKE = None | int | float | str | ModuleType
_BUILT_BY_US = ("model", "layout", "server_set", "strategy", "terms", *registry.PART_KINDS)


def search_also(folders: Iterable[str | Path]) -> None:
    """Add folders to `sys.path`, at the end so that a user's `strategies.py` shadows nothing."""
    sys.path.extend(dict.fromkeys(str(f) for f in folders if str(f) not in sys.path))
    importlib.invalidate_caches()


def resolve(target: Any, key: str) -> Any:
    """Import the object at an import path. A target that is not a string is returned as it is."""
    if not isinstance(target, str):
        return target
    if objects.is_given(target):
        return objects.find(target)
    module_name, _, attribute = target.partition(":")
    try:
        found = importlib.import_module(module_name)
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name in module_name.split(".")
        hint = "; put it beside the config or in the working directory" if missing else ""
        if isinstance(error, ModuleNotFoundError) and error.name in extras.EXTRAS:
            raise KeyProblem(key, extras.how_to_install(error.name)) from error
        raise KeyProblem(key, f"cannot import {module_name}: {_describe(error)}{hint}") from error
    for name in attribute.split("."):
        if not hasattr(found, name):
            hint = suggest(name, (own for own in dir(found) if not own.startswith("_")))
            if module_name == "__main__":
                hint = f"only the script or notebook that defines it can run this; else {hint}"
            if module_name in OWN_PACKAGES:
                hint = f"that is the package of flwr-baselines, so rename your own {module_name}.py"
            raise KeyProblem(key, f"{module_name} has no {name}; {hint}")
        found = getattr(found, name)
    return found


def parameters_of(target: Callable[..., Any]) -> tuple[dict[str, Parameter], bool]:
    """The parameters of `target` and its base classes, and whether it accepts any other keyword.

    A parameter's annotation is used to check the config's value. Annotations are kept only if the
    function has at least one `Annotated` hint, since plain hints are often written loosely.
    Otherwise they are replaced by `Any`.
    """
    functions = [target]
    if isinstance(target, type):
        functions = [vars(c)["__init__"] for c in target.__mro__[:-1] if "__init__" in vars(c)]
    found: dict[str, Parameter] = {}
    for function in functions:
        own = list(inspect.signature(function).parameters.values())[isinstance(target, type) :]
        hints = _checked_hints(function)
        for p in (p for p in own if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)):
            if found.setdefault(p.name, p.replace(annotation=Any)).annotation is Any:
                found[p.name] = found[p.name].replace(annotation=hints.get(p.name, Any))
        if not any(p.kind is p.VAR_KEYWORD for p in own):
            return found, False
    return found, bool(functions)


def _checked_hints(function: Any) -> dict[str, Any]:
    # A hint may name a type that only a type checker imports, or `function` may be a partial.
    with suppress(NameError, TypeError):
        hints = get_type_hints(function, include_extras=True)
        if hints != get_type_hints(function):
            return {n: h for n, h in hints.items() if n not in _BUILT_BY_US}
    return {}


def arguments(
    target: Any, section: str, given: Mapping[str, Any], offered: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The keyword arguments with which to call `target`.

    They are the `given` keys of a config section, which are checked, and the `offered` values for
    which `target` has a parameter.
    """
    if not callable(target):
        raise KeyProblem(section, f"{target!r} is neither a class nor a function")
    taken, open_ended = parameters_of(target)
    keywords = {key: value for key, value in (offered or {}).items() if key in taken}
    for key, value in objects.restored(dict(given)).items():
        if key not in taken and not open_ended:
            hint = suggest(key, (name for name in taken if name not in (offered or {})))
            raise KeyProblem(f"{section}.{key}", f"{_name(target)} takes no such key; {hint}")
        with blamed_on(f"{section}.{key}"):
            annotation = taken[key].annotation if key in taken else Any
            keywords[key] = value if annotation is Any else read_as(annotation, value)
    return keywords


def construct(
    target: Any, section: str, given: Mapping[str, Any], offered: Mapping[str, Any] | None = None
) -> Any:
    """Call `target` with a config section's keys.

    A target that is already an instance is copied, so that a run leaves the caller's object
    unchanged.
    """
    if not callable(target) and not isinstance(target, _NOTHING_TO_MAKE):
        refuse_keys(given, section, target)
        with blamed_on(section):
            return copy.deepcopy(target)
    keywords = arguments(target, section, given, offered)
    with blamed_on(section):
        return target(**keywords)


def refuse_keys(given: Mapping[str, Any], section: str, made: object) -> None:
    for key in given:
        problem = f"cannot change a {type(made).__name__} object; give its class, or remove the key"
        raise KeyProblem(f"{section}.{key}", problem)


def with_keys(target: Any, keywords: Mapping[str, Any]) -> Callable[..., Any]:
    """Bind the keywords: instantiate a class with them, or make a partial of a function."""
    return target(**keywords) if isinstance(target, type) else partial(target, **keywords)


@contextmanager
def blamed_on(key: str) -> Iterator[None]:
    """Report any exception inside the block as an error in the config key `key`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise KeyProblem(key, _describe(error)) from error


def source_files(import_paths: Iterable[str]) -> dict[str, Path]:
    """The source files of the user's modules among `import_paths`, by module name.

    Modules that they import from the same folder are included.
    """
    files, paths = dict[str, Path](), list(import_paths)
    behind = {name for path in paths for name in objects.modules_of(path)}
    named = {path.partition(":")[0] for path in paths}
    for name in sorted(named | behind):
        origin = getattr(sys.modules.get(name), "__file__", None)
        if origin is None or name.split(".")[0] in _OURS:
            continue
        if is_users(name, path := Path(origin).resolve()):
            files |= {name: path, **_neighbours(name, import_root(name, path))}
        elif name in named:
            files[name] = path
    return files


def is_users(module: str, file: Path) -> bool:
    """Whether a module is the user's own: importable, and not part of an installed library."""
    libraries = (Path(sysconfig.get_path(k)).resolve() for k in ("purelib", "platlib", "stdlib"))
    return module != "__main__" and not any(file.is_relative_to(folder) for folder in libraries)


def import_root(module: str, file: Path) -> Path:
    """The folder that must be on the path for that file to be that module."""
    return file.parents[module.count(".") + (file.name == "__init__.py")]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _neighbours(module: str, root: Path) -> dict[str, Path]:
    finder, found = ModuleFinder([str(root)], excludes=_OURS), {}
    try:
        finder.import_hook(module)
    except (ImportError, AttributeError):
        # ModuleFinder cannot enter a package without __init__.py; take all of that package.
        files = (root / module.split(".")[0]).rglob("*.py")
        found = {".".join(path.relative_to(root).with_suffix("").parts): path for path in files}
    named = {name: getattr(each, "__file__", None) for name, each in finder.modules.items()}
    return found | {name: Path(file).resolve() for name, file in named.items() if file}


def _name(target: Any) -> str:
    return getattr(target, "__name__", repr(target))


def _describe(error: Exception) -> str:
    return str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
