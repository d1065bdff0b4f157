"""A sweep file, expanded into the checked config of every run. Nothing here imports torch."""

import itertools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr_baselines.config import fields, objects, values
from flwr_baselines.config.loader import Layers, Place
from flwr_baselines.config.recipes import find_file
from flwr_baselines.config.schema import Config
from flwr_baselines.config.values import describe
from flwr_baselines.config.yaml_reader import KeyPath, read_yaml
from flwr_baselines.errors import InputError, suggest
from flwr_baselines.reports.options import ReportOptions, check_options

MAX_CELLS = 10_000

_KEYS = ("base", "seeds", "grid", "tune", "tune_seeds", "variants", "report")

Settings = dict[str, Any]


@dataclass(frozen=True)
class Candidate:
    tuned: Settings
    config: Config


@dataclass(frozen=True)
class Row:
    """A variant at one point of the grid: a line of the table."""

    variant: str
    point: Settings
    candidates: list[Candidate]

    def label(self, candidate: Candidate) -> str:
        settings = (self.point | candidate.tuned).items()
        return ",".join([self.variant, *(f"{key}={describe(value)}" for key, value in settings)])


@dataclass(frozen=True)
class Plan:
    name: str
    rows: list[Row]
    seeds: list[int]
    tune_seeds: list[int]
    report: ReportOptions


def read_plan(
    source: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any]
) -> Plan:
    if isinstance(source, Mapping):
        return _SweepFile(Path("sweep"), {str(k): v for k, v in source.items()}, {}).plan(overrides)
    path = find_file(source)
    return _SweepFile(path, *read_yaml(path)).plan(overrides)


class _SweepFile:
    def __init__(self, path: Path, content: Settings, lines: dict[KeyPath, int]) -> None:
        self._path, self._lines = path, lines
        self._spelling: dict[str, str] = {}
        for key in content:
            if (plain := key.lower().replace("-", "_")) not in _KEYS:
                problem = suggest(key, _KEYS)
                if plain in Config.model_fields and plain != "seed":
                    problem = "config keys go under base or a variant; is this a config, for `run`?"
                raise self._error((key,), f"unknown key; {problem}")
            if self._spelling.setdefault(plain, key) != key:
                raise self._error((key,), "is given twice; keep one")
        self._content = {plain: content[key] for plain, key in self._spelling.items()}

    def plan(self, overrides: Mapping[str, Any]) -> Plan:
        if "seed" in overrides:
            raise InputError("--set: seed: a sweep takes its seeds from its `seeds` key")
        grid = self._axes(self._content.get("grid"), self._key("grid"))
        given = self._mapping("variants")
        variants = {str(name): self._variant(str(name), own) for name, own in given.items()}
        variants = variants or {"base": self._variant("base", None)}
        seeds = self._seeds("seeds")
        tune_seeds = self._seeds("tune_seeds")
        sizes = [_size(tune) for _, tune, _ in variants.values()]
        each = [_runs(size, seeds, tune_seeds) for size in sizes]
        if (cells := _size(grid) * sum(each)) > MAX_CELLS:
            raise InputError(f"{self._path}: has {cells:,} cells; the limit is {MAX_CELLS:,}")

        base, rows = self._base(), []
        for point, (name, (settings, tune, places)) in itertools.product(
            _points(grid), variants.items()
        ):
            if both := sorted(grid.keys() & tune.keys()):
                raise self._error((*self._key("grid"), both[0]), "is under tune too; keep one")
            candidates = []
            for tuned in _points(tune):
                layers = base.copy()
                layers.add(settings, self._under(*self._key("variants"), name), self._path.parent)
                layers.add(point, self._under(*self._key("grid")), self._path.parent)
                layers.add(tuned, lambda keys, at=places: self._place((*at[keys[0]], keys[0])))  # type: ignore[misc]
                layers.add(overrides, lambda keys: "--set")
                try:
                    candidates.append(Candidate(tuned, layers.validate()))
                except InputError as error:
                    raise InputError(f"{error} (in the variant {name})") from None
            if len(candidates) > 1 and all(c.config == candidates[0].config for c in candidates):
                # --set has fixed every tuned key, so there is nothing left to search.
                candidates = [Candidate({}, candidates[0].config)]
            rows.append(Row(name, point, candidates))
        for key in (key for key, options in grid.items() if len(options) > 1):
            second = next(row for row in rows if _differences(row, rows[0]) == [key])
            if rows[0].candidates[0].config == second.candidates[0].config:
                problem = "changes nothing, since --set or a later key overrides it"
                raise self._error((*self._key("grid"), key), problem)

        try:
            report = check_options(self._mapping("report"), list(variants))
        except InputError as error:
            raise self._error(self._key("report"), str(error)) from None
        seeds = seeds or [rows[0].candidates[0].config.seed]
        return Plan(self._path.stem, rows, seeds, tune_seeds or seeds, report)

    def _base(self) -> Layers:
        """The sweep's base config: a file, a recipe, or inline settings that may extend either."""
        base, key, layers = self._content.get("base"), self._key("base"), Layers()
        if isinstance(base, Config):
            layers.add_source(base)
        elif isinstance(base, dict):
            layers.add_extending(base, self._under(*key), self._path.parent)
        elif base is not None:
            layers.add_extending({"extends": base}, lambda _: self._place(key), self._path.parent)
        return layers

    def _variant(
        self, name: str, given: Any
    ) -> tuple[Settings, dict[str, list[Any]], dict[str, KeyPath]]:
        """A variant's settings, its tuned keys with their values, and where each key is written."""
        where = (*self._key("variants"), name)
        if not isinstance(given, dict | None):
            raise self._error(where, f"expected settings, such as {{strategy: {describe(given)}}}")
        settings = dict(given or {})
        own = next((key for key in settings if key.lower() == "tune"), "tune")
        sources = {
            self._key("tune"): self._content.get("tune"),
            (*where, own): settings.pop(own, None),
        }
        if "seed" in settings:
            raise self._error((*where, "seed"), "a sweep takes its seeds from its `seeds` key")
        tune, places = {}, {}
        for place, axes in sources.items():
            for key, options in self._axes(axes, place).items():
                tune[key], places[key] = options, place
        return settings, tune, places

    def _axes(self, given: Any, where: KeyPath) -> dict[str, list[Any]]:
        if not isinstance(given, dict | None):
            raise self._error(where, "expected keys with lists, such as client.lr: [0.01, 0.1]")
        axes = {}
        for key, options in (given or {}).items():
            if isinstance(options, dict):
                raise self._error((*where, key), f"expected a list; write inner keys as {key}.KEY")
            listed = options if isinstance(options, list | tuple | range) else [options]
            axes[key] = [objects.named(option, key) for option in listed]
            if key.lower() == "seed":
                raise self._error((*where, key), "a sweep takes its seeds from its `seeds` key")
            if not axes[key] or len({describe(o).lower() for o in axes[key]}) < len(axes[key]):
                raise self._error((*where, key), "needs at least one value, and each only once")
        return axes

    def _seeds(self, key: str) -> list[int]:
        given = self._content.get(key)
        if given is None:
            return []
        try:
            if not isinstance(given, list | tuple | range) or not given:
                raise ValueError("expected a list, such as [0, 1, 2]")
            seeds = [values.read_as(fields.Whole, seed) for seed in given]
            if len(set(seeds)) < len(seeds):
                raise ValueError("has a seed twice")
        except ValueError as error:
            raise self._error(self._key(key), str(error)) from None
        return seeds

    def _mapping(self, key: str) -> Settings:
        if not isinstance(given := self._content.get(key), dict | None):
            raise self._error(self._key(key), f"expected a section, but found {values.show(given)}")
        return given or {}

    def _key(self, plain: str) -> KeyPath:
        return (self._spelling.get(plain, plain),)

    def _under(self, *parents: str) -> Place:
        return lambda keys: self._place((*parents, *keys))

    def _place(self, keys: KeyPath) -> str:
        return f"{self._path}:{self._lines[keys]}" if keys in self._lines else str(self._path)

    def _error(self, keys: KeyPath, problem: str) -> InputError:
        return InputError(f"{self._place(keys)}: {'.'.join(keys)}: {problem}")


def _differences(row: Row, other: Row) -> list[str]:
    return [k for k, value in row.point.items() if describe(value) != describe(other.point[k])]


def _runs(candidates: int, seeds: list[int], tune_seeds: list[int]) -> int:
    """The number of runs that one row counts towards `MAX_CELLS`.

    Every candidate runs on the tuning seeds, and the winner runs on the other seeds. The sweep's
    index lists every candidate for every seed, so that count is used if it is larger.
    """
    searched = candidates * len(tune_seeds) + len({*seeds} - {*tune_seeds})
    return max(searched * (candidates > 1), candidates * len(seeds or [0]))


def _size(axes: dict[str, list[Any]]) -> int:
    return math.prod(map(len, axes.values()))


def _points(axes: dict[str, list[Any]]) -> list[Settings]:
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
