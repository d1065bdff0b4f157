"""A table as text: for people, and as CSV and Markdown. A user's names stay plain text."""

from collections.abc import Callable
from functools import partial
from typing import Any

from flwr_baselines.config.values import describe
from flwr_baselines.host.terminal import clock
from flwr_baselines.reports.naming import printable_label
from flwr_baselines.reports.significance import is_significant
from flwr_baselines.reports.table import PREFIXES, Record, Table
from flwr_baselines.reports.units import labelled, shown, unit_of
from flwr_baselines.storage.spreadsheets import csv_lines

Cells = list[list[str]]

_WHEN = {"last": "last", "best": "at best val.", "last5": "last five"}


def for_people(table: Table) -> Cells:
    """The heading, then the rows. Accuracies are percentages, as mean ± deviation over seeds."""
    at, lead = table.options.at, table.lead
    columns: dict[str, Callable[[Record], str]] = {"variant": _shown("variant")}
    columns |= {key: _shown(key) for key in table.grid_keys}
    if any(group.tuned for group in table.groups):
        tuned = {
            id(r): describe(g.tuned) + (" †" if g.at_edge else "")
            for r, g in zip(table.records, table.groups, strict=True)
        }
        columns["tuned"] = lambda record: tuned[id(record)]
    columns["seeds"] = _shown("seeds")
    for when in dict.fromkeys([at, *PREFIXES]):
        columns[f"{labelled(lead)}, {_WHEN[when]}"] = spread(PREFIXES[when] + lead)
        if when == at and any(record["difference"] is not None for record in table.records):
            columns[f"difference to baseline{unit_of(lead)}"] = partial(_difference, lead)
            if any(record["p_value"] is not None for record in table.records):
                columns["p"] = _p_value
    for name in (*table.further_scores, *(n for n in table.options.columns if n in table.scores)):
        columns[f"{labelled(name)}, {_WHEN[at]}"] = spread(PREFIXES[at] + name)
    if any(record[f"personalised_{table.main}_mean"] is not None for record in table.records):
        columns[f"personalised{unit_of(lead)}"] = spread(f"personalised_{table.main}")
    if any(f"worst_client_{table.main}_mean" in record for record in table.records):
        for name in ("client_spread", "worst_client"):
            columns[labelled(name) + unit_of(table.main)] = spread(f"{name}_{table.main}")
    if any("epsilon_max" in record for record in table.records):
        columns["ε"] = _epsilon("epsilon_max")
    for name in (name for name in table.options.columns if name not in table.scores):
        columns[f"{name}, last"] = _shown(f"{name}_mean", "{:,.4g}".format)
    further = {
        "clock": {"simulated time to target": _shown("clock_to_target", clock)},
        "epsilon": {"ε to target": _epsilon("epsilon_to_target")},
    }
    columns |= {
        f"target{unit_of(lead)}": _shown("target", partial(shown, lead)),
        "rounds to target": lambda r: str(
            r["rounds_to_target"] or ("never" if r["seeds"] and r["target"] is not None else "–")
        ),
        "MB to target": _shown("bytes_to_target", lambda value: f"{value / 1e6:,.1f}"),
        **further.get(table.options.x, {}),
        "speed-up": _shown("speed_up", lambda value: f"{value:.2f}×"),
        "worst decile (%)": spread("worst_decile_accuracy"),
        "updates left out": _shown("left_out"),
        "wall time": _shown("wall_seconds_mean", clock),
    }
    if not any(name.endswith("accuracy") for name in (lead, *table.scores)):
        del columns["worst decile (%)"]
    if any(record["status"] != "finished" for record in table.records):
        columns["status"] = _shown("status")
    rows = [[cell(record) for cell in columns.values()] for record in table.records]
    return plain([list(columns), *rows])


def plain(cells: Cells) -> Cells:
    return [[" ".join(printable_label(cell).split()) for cell in row] for row in cells]


def to_csv(table: Table) -> str:
    settings = (key for group in table.groups for key in (*group.point, *group.tuned))
    keys = list(dict.fromkeys(["variant", *settings, *(key for r in table.records for key in r)]))
    rows: list[list[Any]] = [keys, *([record.get(key) for key in keys] for record in table.records)]
    return csv_lines(rows)


def _shown(key: str, form: Callable[[Any], str] = describe) -> Callable[[Record], str]:
    return lambda record: "–" if record.get(key) is None else form(record[key])


def spread(name: str) -> Callable[[Record], str]:
    def cell(record: Record) -> str:
        found = [record.get(f"{name}_{kind}") for kind in ("mean", "std")]
        return " ± ".join(shown(name, v) for v in found if v is not None) or "–"

    return cell


def _difference(score: str, record: Record) -> str:
    """Format a row's difference from the baseline, with its 95% confidence interval."""
    if record["difference"] is None:
        return "–"
    text = ("+" if record["difference"] > 0 else "") + shown(score, record["difference"])
    if record["difference_low"] is not None:
        low, high = (shown(score, record[f"difference_{end}"]) for end in ("low", "high"))
        text += f" ({low} to {high})"
    return text


def _p_value(record: Record) -> str:
    if record["p_value"] is None:
        return "–"
    text = "< 0.001" if record["p_value"] < 0.001 else f"{record['p_value']:.3f}"
    return f"{text} *" if is_significant(record) else text


def legend(table: Table) -> str:
    """Explain the marks in the table's cells. The text is empty if there are none."""
    notes = []
    if any(record["p_value"] is not None for record in table.records):
        notes.append(
            "A difference is the mean over the seeds that a row shares with the baseline, with its "
            "95% interval. * marks p < 0.05 in a paired t-test with Holm's correction."
        )
    if any(group.at_edge for group in table.groups):
        notes.append("† marks a tuned value at the edge of those that were tried.")
    return " ".join(notes)


def _epsilon(key: str) -> Callable[[Record], str]:
    def cell(record: Record) -> str:
        if record.get(key) is None:
            return "–"
        return f"{record[key]:.2f}" + " (simulated)" * record.get("epsilon_simulated", False)

    return cell
