"""Layers of settings (base files, a file, overrides) merged into one validated config."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from flwr_baselines import registry
from flwr_baselines.config import objects, plugins
from flwr_baselines.config.fields import Rule
from flwr_baselines.config.origins import Origins
from flwr_baselines.config.recipes import find_file
from flwr_baselines.config.schema import SECTIONS, Config, rule_of
from flwr_baselines.config.section import OptionalSection
from flwr_baselines.config.tables import has_sites
from flwr_baselines.config.values import show
from flwr_baselines.config.yaml_reader import MAX_DEPTH, KeyPath, parse_value, read_yaml
from flwr_baselines.errors import InputError, KeyProblem

Source = Config | Mapping[str, Any] | str | os.PathLike[str]
Place = Callable[[KeyPath], str]


def load_config(source: Source, overrides: Mapping[str, Any] | None = None) -> Config:
    """Read and validate a config, without reading any data or importing torch.

    Args:
        source: The path of a YAML file, the name of a recipe (a config that comes with this
            package), a dictionary or a `Config`. A file or a dictionary may build on a file or a
            recipe with the key `extends`.
        overrides: Changes to apply on top of `source`, by dotted key, such as
            `{"client.lr": 0.01}`.

    Returns:
        A new `Config`, in which keys that were not given have their defaults. Defaults that
        depend on the method or the data are filled in when a run starts.

    Raises:
        InputError: If there is no such file or recipe, a key is unknown, or a value is invalid.
            The message says where the key was set.

    Example:
        >>> import flwr_baselines
        >>> config = flwr_baselines.load_config("quickstart", {"rounds": 2, "client.lr": 0.01})
        >>> config.rounds, config.client.lr
        (2, 0.01)
        >>> config.data.name
        'digits'
    """
    layers = Layers()
    layers.add_source(source)
    layers.add(overrides or {}, lambda path: "--set")
    return layers.validate()


@contextmanager
def building(config: Config) -> Iterator[None]:
    """A context for building the objects that a config names.

    It makes the user's modules importable, and adds to a key's error the place where the key was
    set.
    """
    plugins.search_also([*reversed(config.origins.folders), Path.cwd()])
    try:
        yield
    except KeyProblem as problem:
        raise config.origins.locate(problem) from None


def name_of(config: Config) -> str:
    source = Path(config.origins.source)
    return source.stem if source.suffix else config.strategy.name.rpartition(":")[2]


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    """Turn the `KEY=VALUE` strings of `--set` options into a dictionary."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {assignment}: expected KEY=VALUE, such as client.lr=0.01")
        overrides[key.strip()] = parse_value(text, f"--set {key}")
    return overrides


def to_yaml(config: Config) -> str:
    return yaml.dump(config.model_dump(), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def flatten(config: Config, **dump: Any) -> dict[str, Any]:
    """The config's values by dotted key. `dump` is passed to `model_dump`."""
    flat: dict[str, Any] = {}
    for name, value in config.model_dump(**dump).items():
        flat |= {f"{name}.{k}": v for k, v in value.items()} if name in SECTIONS else {name: value}
    return flat


class Layers:
    """Settings merged from several sources, of which later ones win.

    Within one layer, whole sections are applied before dotted keys.
    """

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._source = "config"
        self._places: dict[str, str] = {}
        self._folders: list[str] = []

    def copy(self) -> "Layers":
        return copy.deepcopy(self)

    def add_source(self, source: Source) -> None:
        if isinstance(source, Config):
            self.values = source.model_dump(exclude_unset=True)
            self._source, self._places = source.origins.source, dict(source.origins.places)
            self._folders += source.origins.folders
        elif isinstance(source, Mapping):
            self.add_extending(source, lambda path: "config", Path(), ())
        else:
            self.add_file(find_file(source))

    def add_file(self, path: Path, chain: tuple[Path, ...] = ()) -> None:
        settings, lines = read_yaml(path)
        if settings.keys() & {"variants", "seeds", "grid"}:
            raise InputError(f"{path}: is a sweep, not a config; run it with `sweep`")

        def place(keys: KeyPath) -> str:
            return f"{path}:{lines[keys]}" if keys in lines else str(path)

        self.add_extending(settings, place, path.parent, (*chain, path.resolve()))
        self._source = str(path)

    def add(self, layer: Mapping[str, Any], place: Place, beside: Path | None = None) -> None:
        """Merge a layer of settings over the earlier layers.

        `place` tells where a key of the layer is written. `beside` is the folder of the layer's
        file, which is also searched for paths and modules.
        """
        if beside is not None:
            self._folders.append(str(beside.resolve()))
        layer, seen = objects.named(layer), dict[KeyPath, KeyPath]()
        for key in sorted(layer, key=lambda key: str(key).count(".")):
            for path, value, written in _assignments(str(key), layer[key], (), (), place):
                # A dotted key may override a section, but one key spelt twice is a mistake.
                if path in seen and list(map(len, written)) == list(map(len, seen[path])):
                    problem = f"is given twice, also at {place(seen[path])}; keep one"
                    raise InputError(f"{place(written)}: {'.'.join(path)}: {problem}")
                seen[path] = written
                if Rule.PATH in rule_of(".".join(path)) and beside is not None:
                    value = _find_beside(value, beside)
                self._set(path, value, written, place(written))
        if ("data", "name") in seen:
            for path, value in _implied_by_data(self.values["data"]["name"]).items():
                if path not in seen:
                    self._set(path, value, path, place(seen["data", "name"]))
        owner = ("data", "owner")
        if owner in seen and ("partition", "kind") not in seen and self._has_sites():
            self._set(("partition", "kind"), registry.BY_SITE, owner, place(seen[owner]))

    def _has_sites(self) -> bool:
        return has_sites(self.values.get("data", {}))

    def validate(self) -> Config:
        if "kind" not in self.values.get("partition", {}) and self._has_sites():
            self._set(("partition", "kind"), registry.BY_SITE, ("data",), self._source)
        origins = Origins(self._source, dict(self._places), tuple(self._folders))
        try:
            config = Config.model_validate(self.values)
        except ValidationError as error:
            raise origins.locate(_first_problem(error)) from None
        config.note_origins(origins)
        return config

    def add_extending(
        self, layer: Mapping[str, Any], place: Place, beside: Path, chain: tuple[Path, ...] = ()
    ) -> None:
        settings = dict(layer)
        for key in [key for key in settings if str(key).lower() == "extends"]:
            name, where = settings.pop(key), f"{place((key,))}: extends"
            if not isinstance(name, str | os.PathLike):
                raise InputError(f"{where}: expected a file or a recipe, but found {show(name)}")
            try:
                base = find_file(name, beside)
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            if base.resolve() in chain or len(chain) > MAX_DEPTH:
                circle = " → ".join(path.name for path in (*chain, base))
                raise InputError(f"{where}: goes in a circle ({circle}); remove one extends")
            self.add_file(base, chain)
        self.add(settings, place, beside)

    def _set(self, path: KeyPath, value: Any, written: KeyPath, place: str) -> None:
        if path == ("strategy", "name") and "." not in written[0]:
            # One method's keys would be wrong for another method, so a new name drops them. The
            # short form `strategy: NAME` drops them even if the name is the same.
            before = self.values.get("strategy", {}).get("name", "fedavg")
            if len(written) == 1 or str(before).lower() != str(value).lower():
                self.values["strategy"] = {}
        holder = self.values
        for name in path[:-1]:
            if not isinstance(inner := holder.get(name), dict):
                holder[name] = {"name": inner} if isinstance(inner, str) else {}
            holder = holder[name]
        holder[path[-1]] = copy.deepcopy(value)
        self._places[".".join(path)] = place


def _assignments(
    key: str, value: Any, parent: KeyPath, written: KeyPath, place: Place
) -> list[tuple[KeyPath, Any, KeyPath]]:
    """The settings that one key of a layer makes.

    Each is a tuple of the canonical key path, the value, and the keys as the file spells them.
    """
    path, written = parent, (*written, key)
    for name in key.split("."):
        path = (*path, _canonical(name.strip(), path))
    if len(path) > MAX_DEPTH:
        raise InputError(f"{place(written)}: {key[:40]}: is nested over {MAX_DEPTH} levels deep")
    if len(path) > 1 or path[0] not in SECTIONS:
        return [(path, value, written)]
    selector = SECTIONS[path[0]].selector
    if issubclass(SECTIONS[path[0]], OptionalSection) and str(value).lower() in ("none", "false"):
        return [(path, {}, written)]
    if value is None or isinstance(value, Mapping):
        entries = (value or {}).items()
        inner = [a for k, v in entries for a in _assignments(str(k), v, path, written, place)]
        return sorted(inner, key=lambda found: (found[0][1] != selector, len(found[0])))
    if selector is None or not isinstance(value, str):
        raise InputError(f"{place(written)}: {key}: expected a section, but found {show(value)}")
    if path == ("partition",) and value.lower().endswith(".json"):
        selector = "file"
    return [((*path, selector), value, written)]


def _implied_by_data(name: Any) -> dict[KeyPath, Any]:
    """The settings that follow when the data is given as Python objects.

    A `Dataset` does its own preprocessing, and a list of datasets is already a partition.
    """
    if not objects.at_hand(name) or callable(data := objects.find(name)):
        return {}
    implied: dict[KeyPath, Any] = {("data", "augment"): False}
    if objects.one_per_client(data):
        implied["partition", "kind"] = registry.BY_SITE
    return implied


def _canonical(name: str, parent: KeyPath) -> str:
    """The schema's spelling of a key. Built-in keys may use any letter case, and hyphens."""
    section = Config if not parent else SECTIONS.get(parent[0]) if len(parent) == 1 else None
    plain = name.lower().replace("-", "_")
    if parent == ("strategy",) and plain == "lambda":
        return "lam"
    if section is not None and plain == "name" and section.selector:
        return section.selector
    return plain if section is not None and plain in section.model_fields else name


def _find_beside(value: Any, folder: Path) -> Any:
    """Resolve a relative path from the working directory, unless it exists only in `folder`."""
    if isinstance(value, str) and not os.path.lexists(value) and os.path.lexists(folder / value):
        return str(folder / value)
    return value


def _first_problem(error: ValidationError) -> KeyProblem:
    first = error.errors()[0]
    keys, cause = [str(part) for part in first["loc"]], first.get("ctx", {}).get("error")
    if isinstance(cause, KeyProblem):
        return KeyProblem(".".join([*keys, cause.key]), cause.problem)
    return KeyProblem(".".join(keys), str(cause or first["msg"]))


class _Dumper(yaml.SafeDumper):
    """Quotes any text that our reader, unlike PyYAML's, would take for a number."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        plain = data[:1].isalpha() and parse_value(data, "") == data
        return self.represent_scalar(
            "tag:yaml.org,2002:str", data, None if plain or "/" in data else "'"
        )


_Dumper.add_representer(str, _Dumper.represent_str)
