"""Finding the runs under some folders, and grouping them into the rows of a table."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from flwr_baselines.config.fields import Rule
from flwr_baselines.config.loader import flatten
from flwr_baselines.config.schema import Config, rule_of
from flwr_baselines.errors import InputError
from flwr_baselines.host.terminal import readable
from flwr_baselines.reports.doubts import fall_from_best
from flwr_baselines.storage.files import read_lines
from flwr_baselines.storage.folder import SCORES, RunFolder, read_versioned

SWEEP_FILE = "sweep.json"
_ASIDE = Rule.SPEED_ONLY | Rule.INCIDENTAL


class Run:
    """The files of a run, which need not be finished."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.finished, self.diverged = folder.summary_file.exists(), folder.diverged_file.exists()
        self.facts = folder.provenance() if folder.provenance_file.exists() else {}
        self.metrics = folder.metrics()
        # In folder format 1, a run that was cut short has its last scores only in summary.json.
        if self.finished and self.metrics:
            closing = {k: v for k, v in folder.summary().items() if is_score(k) and v is not None}
            self.metrics[-1] |= closing
        self.evaluations = [m for m in self.metrics if any(map(is_score, m))]

    @cached_property
    def config(self) -> Config:
        return self.folder.config()

    @cached_property
    def client_lines(self) -> list[dict[str, Any]]:
        return read_lines(self.folder.clients_file)

    @cached_property
    def clients(self) -> list[dict[str, Any]]:
        """The lines of clients.jsonl, without those of unseen clients."""
        return [line for line in self.client_lines if line["client"] is not None]

    @property
    def client_names(self) -> list[str]:
        """The clients' names, or an empty list unless every client has a name."""
        names = [line.get("name") for line in self.clients]
        return [str(name) for name in names] if all(names) else []

    @property
    def warnings(self) -> list[str]:
        """The warnings that the run stored when it finished."""
        return list(self.folder.summary().get("warnings", [])) if self.finished else []

    @property
    def has_fallen(self) -> bool:
        """Whether the run has ended far below its best validation score."""
        return self.finished and fall_from_best(self.metrics, self.facts["selection"]) is not None

    def score(self, name: str, at: str) -> float | None:
        """A score at the last evaluation, at the best by validation, or over the last five."""
        lines = self.evaluations[-5:] if at == "last5" else self.evaluations[-1:]
        if at == "best" and self.evaluations:
            chosen_by, sign = self.selection
            scored = [line for line in self.evaluations if chosen_by in line]
            lines = [max(scored, key=lambda line: sign * line[chosen_by])] if scored else []
        found = [line[name] for line in lines if line.get(name) is not None]
        return fmean(found) if found and len(found) == len(lines) else None

    def latest(self, name: str) -> float | None:
        """The latest value of `name` in metrics.jsonl. A list counts as its length."""
        found = next((line[name] for line in reversed(self.metrics) if name in line), None)
        return len(found) if isinstance(found, list) else found

    def total(self, name: str) -> float:
        return float(sum(line[name] for line in self.metrics))

    def take_global_as_personal(self) -> None:
        """Use the global model's validation scores as personal scores where the run has none.

        A client without its own model uses the global model, on the same hold-out.
        """
        for line in self.evaluations:
            shared = {f"personal_{k}": v for k, v in line.items() if k.startswith("val_")}
            line |= shared | line

    @property
    def main_score(self) -> tuple[str, int]:
        """The name of the task's main score, and the sign that makes higher better."""
        task = self.facts.get("task", {"score": "accuracy", "lower_is_better": False})
        return task["score"], -1 if task["lower_is_better"] else 1

    @property
    def selection(self) -> tuple[str, int]:
        """The validation score that picks the best round, and the sign that makes higher better."""
        selection = self.facts["selection"]
        return selection["score"], -1 if selection["lower_is_better"] else 1


@dataclass
class Group:
    """The runs of one row, which differ only in their seed."""

    variant: str
    runs: list[Run]
    planned: int
    point: dict[str, Any] = field(default_factory=dict)
    tuned: dict[str, Any] = field(default_factory=dict)
    still_tuning: bool = False
    at_edge: list[str] = field(default_factory=list)
    """The tuned keys whose best value is the lowest or the highest that was tried."""

    @property
    def simulates_privacy(self) -> bool:
        return any("epsilon_simulated" in line for run in self.runs for line in run.metrics[:1])

    @property
    def counted(self) -> list[Run]:
        """The runs to average: the finished ones, or those under way if none has finished yet."""
        finished = [run for run in self.runs if run.finished]
        return finished or [run for run in self.runs if run.evaluations and not run.diverged]


def is_score(name: str) -> bool:
    return name.startswith(SCORES)


def winner(candidates: Sequence[Sequence[RunFolder]], at: str, when_all_ended: bool) -> int | None:
    """The index of the candidate with the best mean validation score.

    A candidate that diverged on any seed loses. If the clients have their own models, the score of
    those models is used.
    """
    if when_all_ended and not all(folder.has_ended() for each in candidates for folder in each):
        return None
    means = []
    for folders in candidates:
        runs = [Run(folder) for folder in folders if folder.holds_run()]
        scores = [_validation(run, at) for run in runs if run.evaluations or run.diverged]
        means.append(fmean(scores) if scores else -math.inf)
    return None if when_all_ended and max(means) == -math.inf else means.index(max(means))


def _validation(run: Run, at: str) -> float:
    if run.diverged:
        return -math.inf
    name, sign = run.selection
    # An older run does not record `has_own_models`. Its global score is then used, so that its
    # sweep keeps the winner that has already run on the other seeds.
    has_own_models = run.facts.get("has_own_models")
    is_left_open = has_own_models and not run.config.evaluation.select.startswith("val_")
    if is_left_open and f"personal_{name}" in run.evaluations[-1]:
        name = f"personal_{name}"
    return -math.inf if (score := run.score(name, at)) is None else sign * score


def collect(folders: Sequence[Path]) -> tuple[list[Group], dict[str, Any]]:
    """Return the table's rows, and the report options of the first sweep among the folders."""
    sweeps: list[Path] = []
    loose: list[Path] = []
    for folder in dict.fromkeys(path.resolve() for path in folders):
        found = _find(folder, depth=3)
        if not found:
            raise InputError(f"{folder} holds no run and no sweep")
        for path in found:
            (sweeps if (path / SWEEP_FILE).is_file() else loose).append(path)
    indices = {path: read_versioned(path / SWEEP_FILE) for path in sweeps}
    groups = [
        (path.name, group) for path, index in indices.items() for group in _sweep_rows(path, index)
    ]
    groups += _loose_rows([Run(RunFolder(path)) for path in dict.fromkeys(loose)])
    names = Counter((group.variant, json.dumps(group.point)) for _, group in groups)
    for origin, group in groups:
        if names[group.variant, json.dumps(group.point)] > 1:
            group.variant = f"{origin}/{group.variant}"
        group.variant = readable(group.variant)
    return [group for _, group in groups], next((index["report"] for index in indices.values()), {})


def _find(folder: Path, depth: int) -> list[Path]:
    if (folder / SWEEP_FILE).is_file() or RunFolder(folder).holds_run():
        return [folder]
    inner = sorted(folder.iterdir()) if depth and folder.is_dir() else []
    return [path for each in inner if each.is_dir() for path in _find(each, depth - 1)]


def _sweep_rows(folder: Path, index: dict[str, Any]) -> list[Group]:
    groups = []
    for row in index["rows"]:
        runs = [
            {int(s): RunFolder(folder / name) for s, name in c["runs"].items()}
            for c in row["candidates"]
        ]
        tried = [[own[seed] for seed in index["tune_seeds"]] for own in runs]
        chosen = winner(tried, index["report"]["at"], when_all_ended=False) if len(runs) > 1 else 0
        assert chosen is not None
        present = [runs[chosen][seed] for seed in index["seeds"] if runs[chosen][seed].holds_run()]
        group = Group(row["variant"], list(map(Run, present)), len(index["seeds"]), row["point"])
        group.tuned = row["candidates"][chosen]["tuned"]
        group.still_tuning = len(runs) > 1 and not all(f.has_ended() for e in tried for f in e)
        if not group.still_tuning:
            group.at_edge = _at_edge(group.tuned, [each["tuned"] for each in row["candidates"]])
        groups.append(group)
    return groups


def _at_edge(best: dict[str, Any], tried: list[dict[str, Any]]) -> list[str]:
    """The tuned keys whose best value is the lowest or the highest that was tried.

    A lowest value of 0 does not count, since there is nothing lower to try.
    """
    found = []
    for key, value in best.items():
        values = [each[key] for each in tried]
        if all(type(each) in (int, float) for each in values) and min(values) < max(values):
            found += [key] if value == max(values) or value == min(values) != 0 else []
    return found


def _loose_rows(runs: list[Run]) -> list[tuple[str, Group]]:
    """Group the runs that belong to no sweep into rows.

    Runs of one experiment with different seeds share a row, which is named after the first run.
    """
    rows: dict[str, list[list[Run]]] = defaultdict(list)
    for run in runs:
        settings = {
            k: v for k, v in flatten(run.config).items() if k != "seed" and not rule_of(k) & _ASIDE
        }
        code = {module: file["sha256"] for module, file in run.facts.get("code", {}).items()}
        alike = rows[json.dumps([settings, code, run.facts.get("data_sha256")], sort_keys=True)]
        # A repeat of one seed is no further evidence, so it gets a row of its own.
        free = (row for row in alike if all(other.config.seed != run.config.seed for other in row))
        if (row := next(free, None)) is None:
            alike.append(row := [])
        row.append(run)
    found = [(row[0].folder.path, row) for alike in rows.values() for row in alike]
    return [(path.parent.name, Group(path.name, row, len(row))) for path, row in found]
