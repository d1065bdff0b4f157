"""The figures of a report, each as PNG and PDF."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from flwr_baselines.reports import sites
from flwr_baselines.reports.figures.clients import draw_bandit, draw_client_accuracy
from flwr_baselines.reports.figures.curves import draw_against, draw_curves
from flwr_baselines.reports.figures.looks import MOST_LINES
from flwr_baselines.reports.figures.ranking import draw_ranking, draw_sites
from flwr_baselines.reports.figures.run import draw_partition
from flwr_baselines.reports.figures.style import (
    MOST_PANELS,
    drawing_math,
    figure,
    panel_grid,
    panels,
    shortened,
)
from flwr_baselines.reports.naming import apart_from_the_method
from flwr_baselines.reports.table import Table, by_point, curve
from flwr_baselines.reports.units import labelled, scale_of, shown

_OURS = re.compile(
    r"(curves|ranking|sites|against|grid|partition|clients|bandit)(-\d+)?\.(png|pdf)"
)


def draw_all(table: Table, folder: Path) -> list[tuple[str, Path]]:
    """Returns each figure's caption and PNG file."""
    folder.mkdir(exist_ok=True)
    for stale in folder.iterdir():
        if _OURS.fullmatch(stale.name):
            stale.unlink()
    drawn = []
    for stem, caption, draw in _figures(table):
        with drawing_math(table.options.math):
            draw(folder / f"{stem}.png", folder / f"{stem}.pdf")
        drawn.append((caption, folder / f"{stem}.png"))
    return drawn


def _figures(table: Table) -> Iterator[tuple[str, str, Callable[..., None]]]:
    if any(curve(group.counted, table.lead) for group in table.groups):
        crowded = [members for members in by_point(table.groups) if len(members) > MOST_LINES]
        for number, members in enumerate(crowded[:MOST_PANELS], 1):
            if any(table.by_seed(table.groups[index]) for index in members):
                where = table.names.point(apart_from_the_method(table.groups[members[0]].point))
                draw = partial(draw_ranking, table, members, title=where)
                yield f"ranking-{number}", f"Ranking{f': {where}' if where else ''}", draw
        has_lines = any(len(curve(group.counted, table.lead)) > 1 for group in table.groups)
        if has_lines or not crowded or table.options.x != "rounds":  # Else the ranking says it all.
            yield "curves", "Learning curves", partial(draw_curves, table)
        for number, key in enumerate(table.grid_keys, 1):
            caption = f"The final score against {table.names.key(key)}"
            yield f"against-{number}", caption, partial(draw_against, table, key)
        if len(table.grid_keys) == 2:
            yield "grid", "The grid", partial(_draw_grid, table)
    firsts = [(g, g.counted[0]) for g in table.groups if g.counted and g.counted[0].clients]
    partitions = {run.facts["partition_sha256"]: (group, run) for group, run in reversed(firsts)}
    for number, (group, run) in enumerate(list(reversed(partitions.values()))[:MOST_PANELS], 1):
        if (counts := np.array([client["train"] for client in run.clients])).any():
            whose = f"{table.names.row(group)}, seed {run.config.seed}"
            draw = partial(
                draw_partition, counts, run.facts["classes"], title=whose, names=run.client_names
            )
            yield f"partition-{number}", f"Who holds which classes: {whose}", draw
    for number, (group, run) in enumerate(firsts[:MOST_PANELS], 1):
        whose = f"{table.names.row(group)}, seed {run.config.seed}"
        if "loss" not in run.clients[0] and any(sum(client["examples"]) for client in run.clients):
            caption = f"Accuracy by client and class: {whose}"
            yield f"clients-{number}", caption, partial(draw_client_accuracy, run, title=whose)
        if any(sites.score_of(row, table.main) is not None for row in sites.client_rows(run)):
            draw = partial(draw_sites, run, title=whose)
            yield f"sites-{number}", f"Each client's test score: {whose}", draw
        if "rewards" in run.clients[0]:
            draw = partial(draw_bandit, run, title=whose)
            yield f"bandit-{number}", f"Clients drawn and kept: {whose}", draw


def _draw_grid(table: Table, *paths: Path) -> None:
    keys, names = table.grid_keys, table.names
    down, across = (shortened(names.key(key), 40) for key in keys)
    rows = [(g, r) for g, r in zip(table.groups, table.records, strict=True) if len(g.point) == 2]
    ticks = [
        list(dict.fromkeys(names.value(key, group.point[key]) for group, _ in rows)) for key in keys
    ]
    variants = list(dict.fromkeys(names.row(group, ()) for group, _ in rows))[:MOST_PANELS]
    maps = np.full((len(variants), *map(len, ticks)), np.nan)
    for group, record in rows:
        value, variant = table.leading(record)[0], names.row(group, ())
        if variant in variants and value is not None:
            place = (
                own.index(names.value(key, group.point[key]))
                for key, own in zip(keys, ticks, strict=True)
            )
            maps[variants.index(variant), *place] = scale_of(table.lead) * value
    lines, columns = panel_grid(len(variants))
    size = (
        (1.6 + 0.6 * len(ticks[1])) * columns + 1,
        (1.3 + 0.45 * len(ticks[0])) * lines,
    )
    low, high = (np.nanmin(maps), np.nanmax(maps)) if np.isfinite(maps).any() else (0, 100)
    width, height = table.options.size or size
    with figure((width, height), *paths) as drawn:
        own_axes = panels(drawn, len(variants))
        for axes, variant, values in zip(own_axes, variants, maps, strict=True):
            image = axes.imshow(values, cmap="viridis", vmin=low, vmax=high, aspect="auto")
            for (y, x), value in np.ndenumerate(values):
                colour = "white" if value <= low + 0.6 * (high - low) else "black"
                text = "–" if np.isnan(value) else shown(table.lead, value / scale_of(table.lead))
                axes.text(x, y, text, ha="center", va="center", color=colour)
            axes.set(title=shortened(variant, 45), ylabel=down, xlabel=across)
            turned: Any = {"rotation": 30, "ha": "right"} if max(map(len, ticks[1])) > 7 else {}
            for axis, own, looks in ((axes.yaxis, ticks[0], {}), (axes.xaxis, ticks[1], turned)):
                axis.set_ticks(range(len(own)), [shortened(tick, 20) for tick in own], **looks)
        drawn.colorbar(image, ax=own_axes, label=labelled(table.lead))
