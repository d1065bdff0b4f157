"""A table as text: for people, and as CSV and Markdown. A user's names stay plain text."""

import csv
import io
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from flwr_baselines.config.values import describe
from flwr_baselines.host.terminal import clock, printable, readable
from flwr_baselines.reports.table import PREFIXES, Record, Table
from flwr_baselines.reports.units import labelled, shown, unit_of

Cells = list[list[str]]

_WHEN = {"last": "last", "best": "at best val.", "last5": "last five"}


def for_people(table: Table) -> Cells:
    """The heading, then the rows. Accuracies are percentages, as mean ± deviation over seeds."""
    at, lead = table.options.at, table.lead
    columns: dict[str, Callable[[Record], str]] = {"variant": _shown("variant")}
    columns |= {key: _shown(key) for key in table.grid_keys}
    if any(group.tuned for group in table.groups):
        tuned = {id(r): describe(g.tuned) for r, g in zip(table.records, table.groups, strict=True)}
        columns["tuned"] = lambda record: tuned[id(record)]
    columns["seeds"] = _shown("seeds")
    for when in dict.fromkeys([at, *PREFIXES]):
        columns[f"{labelled(lead)}, {_WHEN[when]}"] = spread(PREFIXES[when] + lead)
    for name in (*table.further_scores, *(n for n in table.options.columns if n in table.scores)):
        columns[f"{labelled(name)}, {_WHEN[at]}"] = spread(PREFIXES[at] + name)
    if any(record[f"personalised_{table.main}_mean"] is not None for record in table.records):
        columns[f"personalised{unit_of(lead)}"] = spread(f"personalised_{table.main}")
    if any("epsilon_mean" in record for record in table.records):
        columns["ε"] = _epsilon("epsilon_mean")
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
    return [[" ".join(printable(cell).split()) for cell in row] for row in cells]


def to_csv(table: Table) -> str:
    settings = (key for group in table.groups for key in (*group.point, *group.tuned))
    keys = list(dict.fromkeys(["variant", *settings, *(key for r in table.records for key in r)]))
    rows: list[list[Any]] = [keys, *([record.get(key) for key in keys] for record in table.records)]
    return "".join(map(_csv_line, rows))


def _csv_line(row: list[Any]) -> str:
    # The writer quotes a carriage return only if its own lines end in one.
    csv.writer(buffer := io.StringIO(), lineterminator="\r\n").writerow(map(_inert, row))
    return readable(buffer.getvalue().removesuffix("\r\n")) + "\n"


def to_markdown(cells: Cells) -> str:
    rows = [[re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", cell) for cell in row] for row in cells]
    rows.insert(1, ["---"] * len(rows[0]))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _shown(key: str, form: Callable[[Any], str] = describe) -> Callable[[Record], str]:
    return lambda record: "–" if record.get(key) is None else form(record[key])


def spread(name: str) -> Callable[[Record], str]:
    def cell(record: Record) -> str:
        found = [record.get(f"{name}_{kind}") for kind in ("mean", "std")]
        return " ± ".join(shown(name, v) for v in found if v is not None) or "–"

    return cell


def _epsilon(key: str) -> Callable[[Record], str]:
    def cell(record: Record) -> str:
        if record.get(key) is None:
            return "–"
        return f"{record[key]:.2f}" + " (simulated)" * record.get("epsilon_simulated", False)

    return cell


def _inert(value: Any) -> Any:
    """A spreadsheet takes text that starts like a formula for one; an apostrophe stops that."""
    if isinstance(value, dict | list | bool):
        value = describe(value)
    formula = isinstance(value, str) and value.lstrip(" ")[:1] in tuple("=+-@\t\r")
    return f"'{value}" if formula else value
