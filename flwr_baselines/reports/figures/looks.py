"""Which line gets which colour. Of many lines, only a few get one."""

from collections.abc import Collection, Sequence
from itertools import cycle
from statistics import fmean
from typing import Any

from flwr_baselines.reports.collect import Group
from flwr_baselines.reports.figures.style import COLOURS
from flwr_baselines.reports.table import Table

Looks = dict[str, dict[str, Any]]

FAINT, STRONG = "#c8c8c8", COLOURS[1]
MOST_LINES = 10
"""More than these cannot be told apart."""


def looks_of(table: Table, keys: Collection[str] | None, groups: Sequence[Group] = ()) -> Looks:
    """By the rows' names along those keys."""
    members: dict[str, list[Group]] = {}
    for group in groups or table.groups:
        members.setdefault(table.names.row(group, keys), []).append(group)
    marked = [n for n, own in members.items() if own[0].variant in table.options.highlight]
    coloured = list(members) if len(members) <= MOST_LINES else _chosen(table, members, marked)
    colours = [colour for colour in COLOURS if not (marked and colour == STRONG)]
    plain = [name for name in members if name in coloured and name not in marked]
    looks: Looks = {name: {"color": FAINT, "linewidth": 0.8, "zorder": 1} for name in members}
    for name, colour, dashes in zip(plain, cycle(colours), cycle(["-", "--", "-.", ":"])):
        looks[name] = {"color": colour, "linestyle": dashes} | ({"linewidth": 1} if marked else {})
    for name, dashes in zip(marked, cycle(["-", "--", "-.", ":"])):
        looks[name] = {"color": STRONG, "linestyle": dashes, "linewidth": 2.5, "zorder": 3}
    return looks


def _chosen(table: Table, members: dict[str, list[Group]], marked: list[str]) -> list[str]:
    """The highlighted ones, the baseline, and then the best."""

    def merit(name: str) -> float:
        scores = [score for group in members[name] for score in table.by_seed(group).values()]
        return table.sign_of(table.lead) * fmean(scores) if scores else -float("inf")

    named = (name for name, own in members.items() if own[0].variant == table.options.baseline)
    ranked = [*marked, next(named, next(iter(members))), *sorted(members, key=merit, reverse=True)]
    return list(dict.fromkeys(ranked))[: max(len(COLOURS) - 1, len(marked) + 1)]


def in_legend(looks: Looks) -> Looks:
    """The faint lines share one entry."""
    faint = [look for look in looks.values() if look["color"] == FAINT]
    shown = {name: look for name, look in looks.items() if look["color"] != FAINT}
    return shown | ({f"{len(faint)} others": faint[0]} if faint else {})
