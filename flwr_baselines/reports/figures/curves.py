"""The leading score along a run's cost, and at the end along a key of the grid."""

import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator
from matplotlib.transforms import ScaledTranslation

from flwr_baselines.reports.costs import AXES, costs
from flwr_baselines.reports.figures.looks import FAINT, Looks, in_legend, looks_of
from flwr_baselines.reports.figures.style import (
    MOST_PANELS,
    figure,
    panel_grid,
    panels,
    shortened,
    whole_ticks,
)
from flwr_baselines.reports.naming import apart_from_the_method
from flwr_baselines.reports.table import Table, by_point, curve
from flwr_baselines.reports.units import labelled, scale_of

# Past this ratio of the largest value to the smallest, an axis is logarithmic.
_WIDE = 20
# Under this many inches, as in a column of a paper, the legend goes below.
_NARROW = 5.5


def draw_curves(table: Table, *paths: Path) -> None:
    """One panel for each point of the grid; or, with a single variant, one line."""
    points, cost, names = by_point(table.groups), table.options.x, table.names
    varies: list[str] | None = ["strategy"]
    if max(map(len, points)) == 1:
        points, varies = [list(range(len(table.groups)))], None
    points, looks = points[:MOST_PANELS], looks_of(table, varies)
    with figure(_size(table, len(points), looks), *paths) as drawn:
        for axes, members in zip(panels(drawn, len(points), sharey=True), points, strict=True):
            ends = []
            for group in (table.groups[index] for index in members):
                scores = curve(group.counted, table.lead)
                if scores and (spent := costs(group.counted, cost, scores)):
                    across = np.array(spent) / (1e6 if cost == "bytes" else 1)
                    values = scale_of(table.lead) * np.array(list(scores.values()))
                    look, mean = looks[names.row(group, varies)], values.mean(axis=1)
                    axes.plot(across, mean, **look, marker="o" if len(mean) == 1 else "")
                    if values.shape[1] > 1 and look["color"] != FAINT:
                        band = mean + np.outer([-1, 1], values.std(axis=1, ddof=1))
                        axes.fill_between(across, *band, color=look["color"], alpha=0.13, lw=0)
                    ends.append(across[-1])
            title = names.point(apart_from_the_method(table.groups[members[0]].point))
            axes.set(xlabel=AXES[cost], title=shortened(title, 120, 40) if varies else "")
            axes.grid()
            if cost == "rounds":
                whole_ticks(axes.xaxis)
            elif _is_wide(ends):
                _logarithmic(axes)
            if table.options.xlim:
                axes.set_xlim(*table.options.xlim)
        _finish(drawn, table, looks)


def draw_against(table: Table, key: str, *paths: Path) -> None:
    """One line for each variant and each point of the other keys. Names get dots, not lines."""
    names, others = table.names, [other for other in table.grid_keys if other != key]
    rows = [(g, r) for g, r in zip(table.groups, table.records, strict=True) if key in g.point]
    ticks = {names.value(key, group.point[key]): group.point[key] for group, _ in rows}
    numeric = all(type(value) in (int, float) for value in ticks.values())
    places = ticks if numeric else {tick: place for place, tick in enumerate(ticks)}
    looks = looks_of(table, others, [group for group, _ in rows])
    with figure(_size(table, 1, looks, 0.9 * len(ticks)), *paths) as drawn:
        axes = drawn.subplots()
        for number, (name, look) in enumerate(looks.items()):
            look |= {"marker": "o", "markersize": 4}
            look |= {} if numeric else {"linestyle": "none"}
            aside = 0 if numeric else 0.7 * ((number + 0.5) / len(looks) - 0.5)
            found = sorted(
                (places[names.value(key, group.point[key])] + aside, mean, deviation or 0)
                for group, record in rows
                if names.row(group, others) == name
                for mean, deviation in [table.leading(record)]
                if mean is not None
            )
            across, *score = np.array(found).reshape(-1, 3).T
            # On an axis of numbers, the lines move apart by a few points, and so do their bars.
            points = min(3, 24 / len(looks)) * (number - (len(looks) - 1) / 2) if numeric else 0
            moved = axes.transData + ScaledTranslation(points / 72, 0, drawn.dpi_scale_trans)
            mean, deviation = (scale_of(table.lead) * each for each in score)
            axes.errorbar(across, mean, deviation, transform=moved, elinewidth=1, **look)
            axes.update_datalim(
                np.c_[[*across, *across], [*(mean - deviation), *(mean + deviation)]]
            )
        axes.autoscale_view()
        if numeric and _is_wide(list(ticks.values())):
            _logarithmic(axes)
        axes.set_xticks(list(places.values()), [shortened(t, 40, 12) for t in ticks])
        axes.set(xlabel=shortened(names.key(key), 60))
        axes.grid(axis="both" if numeric else "y")
        _finish(drawn, table, looks)


def _size(table: Table, count: int, looks: Looks, least_width: float = 0) -> tuple[float, float]:
    if size := table.options.size:
        return size[0], size[1]
    (rows, columns), looks = panel_grid(count), in_legend(looks)
    legend_width = 0.6 + 0.07 * min(max(map(len, looks)), 80)
    width = max(3.6 * columns, 5, min(least_width, 14)) + legend_width
    return width, max(3.1 * rows, 0.22 * len(looks) + 0.3)


def _is_wide(values: list[float]) -> bool:
    return 0 < _WIDE * min(values, default=0) < max(values, default=math.inf)


def _logarithmic(axes: Axes) -> None:
    """With plain numbers, since these figures do not parse the mathematics of the usual ticks."""
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:,g}")


def _finish(drawn: Figure, table: Table, looks: Looks) -> None:
    if table.options.ylim:
        drawn.axes[0].set_ylim(*table.options.ylim)
    drawn.supylabel(shortened(labelled(table.lead), 80), fontsize="medium")
    looks = in_legend(looks)
    lines, names = (
        [Line2D([], [], **look) for look in looks.values()],
        [shortened(n, 80) for n in looks],
    )
    if table.options.size and (width := table.options.size[0]) < _NARROW:
        across = max(int(width / (0.5 + 0.065 * min(max(map(len, looks)), 80))), 1)
        drawn.legend(lines, names, loc="outside lower center", ncols=across, fontsize="small")
    else:
        drawn.legend(lines, names, loc="outside right center")
