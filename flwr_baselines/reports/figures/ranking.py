"""Dots in rows: the methods by their leading score, and a run's clients by theirs."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from flwr_baselines.reports import sites
from flwr_baselines.reports.collect import Run
from flwr_baselines.reports.figures.looks import STRONG
from flwr_baselines.reports.figures.style import COLOURS, figure, shortened, whole_ticks
from flwr_baselines.reports.significance import half_width, is_significant
from flwr_baselines.reports.table import Table
from flwr_baselines.reports.units import labelled, scale_of

_INCHES_PER_ROW = 0.18


def draw_ranking(table: Table, members: Sequence[int], *paths: Path, title: str = "") -> None:
    """Those rows of the table, with the best on top. A bar is the 95% interval of the mean."""
    options, scale = table.options, scale_of(table.lead)
    scores = {k: [scale * s for s in table.by_seed(table.groups[k]).values()] for k in members}
    ranked = sorted(
        filter(scores.get, members), key=lambda k: table.sign_of(table.lead) * fmean(scores[k])
    )
    width, height = options.size or (6, 1 + _INCHES_PER_ROW * len(ranked))
    keys = ["strategy"] if len({table.groups[k].variant for k in members}) > 1 else None
    baseline = next((k for k in ranked if table.groups[k].variant == options.baseline), members[0])
    with figure((width, height), *paths, title=title) as drawn:
        axes, names = drawn.subplots(), []
        for place, k in enumerate(ranked):
            own, group = scores[k], table.groups[k]
            colour = STRONG if group.variant in options.highlight else COLOURS[0]
            mean, reach = fmean(own), half_width(own) if len(own) > 1 else 0
            axes.plot([mean - reach, mean + reach], [place] * 2, color=colour, lw=3, alpha=0.2)
            axes.plot(mean, place, "o", color=colour, ms=4)
            axes.plot(own, [place] * len(own), "|", color=colour, ms=5)
            mark = " *" if is_significant(table.records[k]) else ""
            names.append(shortened(table.names.row(group, keys), 50) + mark)
        size = min(9, 0.9 * 72 * (height - 0.7) / len(ranked))
        axes.set_yticks(range(len(ranked)), names, fontsize=size)
        for label, k in zip(axes.get_yticklabels(), ranked, strict=True):
            if table.groups[k].variant in options.highlight:
                label.set(color=STRONG, fontweight="bold")
        if baseline in ranked:
            axes.axvline(fmean(scores[baseline]), color="#777777", lw=0.8, ls="--", zorder=0)
        # With few seeds an interval can be far wider than all differences, which it must not hide.
        every = [score for own in scores.values() for score in own]
        room = 0.25 * (max(every) - min(every)) or 1
        low, high = axes.get_xlim()
        if scale == 100:
            low, high = max(low, 0), min(high, 100)
        axes.set_xlim(*options.ylim or (max(low, min(every) - room), min(high, max(every) + room)))
        key = "mean, seeds and 95% interval; dashed: baseline"
        axes.set(xlabel=f"{shortened(labelled(table.lead), 80)}\n{key}", ylim=(-1, len(ranked)))
        axes.grid(axis="x")


def draw_sites(run: Run, *paths: Path, title: str = "") -> None:
    """Each client's test score. Too many to name become a histogram."""
    (main, sign), rows = run.main_score, sites.client_rows(run)
    scored = [(score, row) for row in rows if (score := sites.score_of(row, main)) is not None]
    scored.sort(key=lambda pair: sign * pair[0])
    values, is_few = (
        [scale_of(main) * score for score, _ in scored],
        len(scored) <= sites.MOST_SHOWN,
    )
    height = 1.3 + 0.22 * len(scored) if is_few else 3
    with figure((6, height), *paths, title=title) as drawn:
        axes = drawn.subplots()
        if is_few:
            colours = [STRONG if row["client"] is None else COLOURS[0] for _, row in scored]
            axes.scatter(values, range(len(values)), color=colours, zorder=2)
            axes.set_yticks(range(len(values)), [shortened(sites.called(r), 40) for _, r in scored])
            axes.set_ylim(-0.7, len(values) - 0.3)
        else:
            unseen = [row["client"] is None for _, row in scored]
            each = [
                [v for v, u in zip(values, unseen, strict=True) if u == kind] for kind in (0, 1)
            ]
            names = ["trained", "unseen"]
            axes.hist(each, bins=20, stacked=True, color=[COLOURS[0], STRONG], label=names)
            axes.set_ylabel("clients")
            whole_ticks(axes.yaxis)
            if any(unseen):
                axes.legend()
        axes.set_xlabel(shortened(labelled(f"test_{main}"), 80))
        axes.grid()
