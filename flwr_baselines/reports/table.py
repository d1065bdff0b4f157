"""The numbers of a report: one record for each row."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from flwr_baselines.errors import InputError, suggest
from flwr_baselines.host.terminal import printable
from flwr_baselines.reports.collect import Group, Run, is_score
from flwr_baselines.reports.costs import costs
from flwr_baselines.reports.naming import Names, apart_from_the_method
from flwr_baselines.reports.options import ReportOptions, require_fraction
from flwr_baselines.reports.significance import compare
from flwr_baselines.reports.sites import spread_over_clients, worst_client
from flwr_baselines.storage.folder import ATTACK_SUCCESS

Record = dict[str, Any]

PREFIXES = {"last": "", "best": "best_", "last5": "last5_"}
_LOWER_IS_BETTER = ("_loss", "_mae", "_rmse", "_perplexity", "_calibration_error", ATTACK_SUCCESS)
_LEADING = ("unseen", "test", "personal_test", "personal_val", "val")


@dataclass(frozen=True)
class Table:
    groups: list[Group]
    records: list[Record]
    options: ReportOptions
    scores: list[str]
    """Every score that some run has."""
    main: str
    """The task's main score."""
    lead: str
    """The score that curves and targets use. By default it is the main score on one split, such as
    `test_accuracy`."""
    warnings: list[str]
    sign: int
    """The factor, 1 or -1, that makes a higher main score better."""

    @property
    def names(self) -> Names:
        return Names(self.grid_keys, self.options.labels, self.options.math)

    @property
    def further_scores(self) -> list[str]:
        """The scores that are shown beside the leading score."""
        tests = (
            n for n in self.scores if "test_" in n or n.startswith(("unseen_", ATTACK_SUCCESS))
        )
        return [name for name in tests if name != self.lead and not name.endswith("_loss")]

    def leading(self, record: Record) -> tuple[float | None, float | None]:
        """The mean and the standard deviation of a row's leading score."""
        name = PREFIXES[self.options.at] + self.lead
        return record.get(f"{name}_mean"), record.get(f"{name}_std")

    def by_seed(self, group: Group) -> dict[int, float]:
        """The leading score of each of a row's runs, by seed."""
        return _by_seed(group, self.lead, self.options.at)

    def sign_of(self, score: str) -> int:
        return _sign(score, self.main, self.sign)

    @property
    def grid_keys(self) -> list[str]:
        return list(dict.fromkeys(key for group in self.groups for key in group.point))


def build_table(groups: list[Group], options: ReportOptions) -> Table:
    runs = [run for group in groups for run in group.counted]
    main, sign = runs[0].main_score if runs else ("accuracy", 1)
    if (options.score or main).endswith("accuracy"):
        require_fraction(options.target)
    leading = [f"{split}_{main}" for split in _LEADING]
    if not _common(groups, leading):
        for run in runs:
            run.take_global_as_personal()
    found = set().union(*map(_scores_of, groups))
    scores = sorted(found, key=lambda name: ((*leading, name).index(name), name))
    lead = next(iter(_common(groups, leading) + [n for n in leading if n in scores]), leading[0])
    lead = options.score or lead
    warnings = _warnings(groups) + _lacking(groups, scores, options) + _warnings_of_runs(groups)
    warnings += _warning_of_edges(groups)
    records = [_record(group, scores, main, options.columns) for group in groups]
    for members in by_point(groups):
        rows = [(groups[i], records[i]) for i in members]
        _add_speed(rows, lead, _sign(lead, main, sign), options)
        _add_significance(rows, lead, options)
    return Table(groups, records, options, scores, main, lead, warnings, sign)


def _sign(score: str, main: str, sign_of_main: int) -> int:
    return sign_of_main if score.endswith(main) else -1 if score.endswith(_LOWER_IS_BETTER) else 1


def _lacking(groups: list[Group], scores: list[str], options: ReportOptions) -> list[str]:
    """Refuse a score, column or cost that no run has, and warn of rows that lack the cost."""
    if not (begun := [group for group in groups if group.counted]):
        return []
    logged = {name for g in begun for run in g.counted for line in run.metrics for name in line}
    asked = [("score", options.score, scores), *(("columns", n, logged) for n in options.columns)]
    for key, name, known in asked:
        if name is not None and name not in known:
            raise InputError(f"{key}: no run has {name}; {suggest(name, sorted(known))}")
    without = [group.variant for group in begun if costs(group.counted, options.x, []) is None]
    if len(without) == len(begun):
        section = "a system section" if options.x == "clock" else "privacy with noise"
        raise InputError(f"x: no run has {options.x}, which comes with {section}")
    return [f"{name} has no {options.x}, and so no curve." for name in dict.fromkeys(without)]


def _scores_of(group: Group) -> set[str]:
    return {
        name
        for run in group.counted
        for m in run.evaluations
        for name in m
        if is_score(name) or name == ATTACK_SUCCESS
    }


def _common(groups: list[Group], names: list[str]) -> list[str]:
    """The scores among `names` that all rows have, so that the rows can be compared."""
    each = [own for own in map(_scores_of, groups) if own]
    return [name for name in names if all(name in own for own in each)]


def by_point(groups: Sequence[Group]) -> list[list[int]]:
    """Group the indices of rows that compete: those whose grid points differ only in the method."""
    members = defaultdict(list)
    for index, group in enumerate(groups):
        members[json.dumps(apart_from_the_method(group.point))].append(index)
    return list(members.values())


def curve(runs: Sequence[Run], name: str) -> dict[int, list[float]]:
    """By round, each run's latest score. A run that has stopped keeps its last."""
    each = [{m["round"]: m[name] for m in r.evaluations if m.get(name) is not None} for r in runs]
    reached = min((len(run.metrics) for run in runs if not run.finished), default=math.inf)
    latest: dict[int, float] = {}
    points = {}
    for t in sorted({t for own in each for t in own if t <= reached}):
        latest |= {index: own[t] for index, own in enumerate(each) if t in own}
        if len(latest) == len(runs):
            points[t] = [latest[index] for index in range(len(runs))]
    return points


def _record(group: Group, scores: list[str], main: str, columns: Sequence[str]) -> Record:
    runs = group.counted
    record = {"variant": group.variant, **group.point, **group.tuned}
    if group.tuned:
        record["tuned_at_edge"] = " ".join(group.at_edge)
    record |= {"seeds": len(runs), "status": _status(group)}
    record["left_out"] = sum(len(m.get("failed", ())) for run in runs for m in run.metrics)

    def add(name: str, measure: Callable[..., float | None], *arguments: str) -> None:
        found = [value for run in runs if (value := measure(run, *arguments)) is not None]
        record[f"{name}_mean"] = fmean(found) if found else None
        record[f"{name}_std"] = stdev(found) if len(found) > 1 else None

    for name in dict.fromkeys(["test_accuracy", f"test_{main}", *scores]):
        for at, prefix in PREFIXES.items():
            add(prefix + name, Run.score, name, at)
    add("worst_decile_accuracy", _worst_decile)
    if any(worst_client(run, main) is not None for run in runs):
        add(f"client_spread_{main}", spread_over_clients, main)
        add(f"worst_client_{main}", worst_client, main)
    add(f"personalised_{main}", _personalised)
    add("wall_seconds", _wall_seconds)
    for way in ("bytes_up", "bytes_down"):
        add(f"total_{way}", Run.total, way)
    for name in (
        n for n in ("clock", "epsilon") if any(n in m for r in runs for m in r.metrics[-1:])
    ):
        add(name, Run.latest, name)
    if "epsilon_mean" in record:  # Only the largest ε is a guarantee that holds for every run.
        spent = [run.latest("epsilon") for run in runs]
        record["epsilon_max"] = None if None in spent else max(each or 0.0 for each in spent)
    if group.simulates_privacy:
        record["epsilon_simulated"] = True
    for name in (name for name in columns if name not in scores):
        add(name, Run.latest, name)
    return record


def _status(group: Group) -> str:
    finished = sum(run.finished for run in group.runs)
    notes = ["still tuning"] * group.still_tuning
    if diverged := sum(run.diverged for run in group.runs):
        notes.append(f"{diverged} of {group.planned} diverged")
    if fallen := sum(run.has_fallen for run in group.runs):
        notes.append(f"{fallen} of {group.planned} ended far below their best")
    if due := group.planned - finished - diverged:
        reached = max((len(run.metrics) for run in group.counted if not run.finished), default=0)
        how_far = f", up to round {reached}" if reached else ""
        notes.append(f"{due} of {group.planned} unfinished{how_far}")
    return "; ".join(notes) or "finished"


def _worst_decile(run: Run) -> float | None:
    """The mean hold-out accuracy of the worst tenth of the clients."""
    if not any(name.endswith("val_accuracy") for line in run.evaluations[-1:] for name in line):
        return None
    each = sorted(sum(c["correct"]) / n for c in run.clients if (n := sum(c["examples"])))
    return fmean(each[: math.ceil(len(each) / 10)]) if each else None


def _personalised(run: Run) -> float | None:
    return run.folder.summary().get("personalised", {}).get("after") if run.finished else None


def _wall_seconds(run: Run) -> float:
    if run.finished:
        return float(run.folder.summary()["wall_seconds"])
    return run.total("seconds")


def _baseline_among(rows: list[tuple[Group, Record]], options: ReportOptions) -> int | None:
    named = (place for place, (group, _) in enumerate(rows) if group.variant == options.baseline)
    return next(named, 0 if options.baseline is None else None)


def _by_seed(group: Group, score: str, at: str) -> dict[int, float]:
    found = {run.config.seed: run.score(score, at) for run in group.counted}
    return {seed: value for seed, value in found.items() if value is not None}


def _add_significance(rows: list[tuple[Group, Record]], lead: str, options: ReportOptions) -> None:
    """Add each row's difference from the baseline, and its significance, to the row's record.

    Unfinished runs are left out, since their scores cannot be compared with final scores.
    """
    place = _baseline_among(rows, options)
    scores = [
        _by_seed(group, lead, options.at) if all(run.finished for run in group.counted) else {}
        for group, _ in rows
    ]
    baseline = {} if place is None else scores[place]
    others = [{} if index == place else own for index, own in enumerate(scores)]
    for (_, record), columns in zip(rows, compare(others, baseline), strict=True):
        record |= columns


def _warning_of_edges(groups: list[Group]) -> list[str]:
    if not (found := [group for group in groups if group.at_edge]):
        return []
    first, key = found[0], found[0].at_edge[0]
    return [
        printable(
            f"In {len(found)} of {sum(bool(group.tuned) for group in groups)} tuned rows the best "
            f"value is the lowest or the highest that was tried, such as {key} {first.tuned[key]} "
            f"for {first.variant}. A better one may lie beyond; the table marks them with †."
        )
    ]


def _add_speed(
    rows: list[tuple[Group, Record]], lead: str, sign: int, options: ReportOptions
) -> None:
    """Add each row's cost to reach the target, and its speed-up over the baseline.

    Both use the mean curve over seeds, because a single seed may never reach the baseline's mean.
    """
    place = _baseline_among(rows, options)
    baseline = {} if place is None else rows[place][1]
    target: Any = baseline.get(f"{lead}_mean") if options.target == "baseline" else options.target
    for group, record in rows:
        means = {t: fmean(each) for t, each in curve(group.counted, lead).items()}
        reached = next(
            (t for t in means if target is not None and sign * means[t] >= sign * target), None
        )
        record["target"] = target
        for kind in ("rounds", "bytes", options.x):
            spent = costs(group.counted, kind, [reached]) if reached else None
            record[f"{kind}_to_target"] = spent[0] if spent else None
    for _, record in rows:
        theirs, own = (each.get(f"{options.x}_to_target") for each in (baseline, record))
        record["speed_up"] = theirs / own if theirs and own else None


def _warnings(groups: list[Group]) -> list[str]:
    found = []
    for members in by_point(groups):
        seen: dict[tuple[str, Any], tuple[str, Any]] = {}
        for group in (groups[index] for index in members):
            seeds = sorted(run.config.seed for run in group.counted)
            for run in group.counted:
                facts = {
                    ("data", None): run.facts["data_sha256"],
                    ("partition", run.config.seed): run.facts["partition_sha256"],
                    ("their seeds, and so in their partitions", None): seeds,
                }
                for key, fact in facts.items():
                    first, theirs = seen.setdefault(key, (group.variant, fact))
                    if theirs != fact:
                        found.append(f"{first} and {group.variant} differ in {key[0]}.")
                        break
    return list(dict.fromkeys(found))


def _warnings_of_runs(groups: list[Group]) -> list[str]:
    """The runs' warnings, each once. A warning names its rows unless all rows have it."""
    rows: dict[str, dict[str, None]] = defaultdict(dict)
    for group in groups:
        for warning in (warning for run in group.counted for warning in run.warnings):
            rows[warning][group.variant] = None
    everyone = {group.variant for group in groups}
    return [
        printable(warning if own.keys() == everyone else f"{', '.join(own)}: {warning}")
        for warning, own in rows.items()
    ]
