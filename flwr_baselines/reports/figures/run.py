"""The figures of a single run."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import PowerNorm
from numpy.typing import NDArray

from flwr_baselines.reports.figures.style import COLOURS, class_map, figure, grouped, whole_ticks
from flwr_baselines.reports.units import labelled, scale_of


def draw_partition(
    counts: NDArray[np.int64],
    classes: Sequence[str],
    *paths: Path,
    title: str = "",
    names: Sequence[str] = (),
) -> None:
    sizes, order = counts.sum(axis=1), grouped(counts)
    with figure((7, 4.2), *paths, title=title) as drawn:
        top, main = drawn.subplots(2, sharex=True, height_ratios=(1, 4))
        edges = np.arange(len(sizes) + 1) - 0.5
        top.fill_between(edges, [*sizes[order], 0], step="post", color=COLOURS[0], linewidth=0)
        top.set(ylabel="examples", ylim=(0, None))
        image = class_map(
            main,
            counts[order],
            classes,
            [names[k] for k in order if names],
            cmap="Blues",
            norm=PowerNorm(0.5, vmin=0),
        )
        drawn.colorbar(image, ax=main, label="training examples")


def draw_curves(metrics: list[dict[str, Any]], score: str, *paths: Path) -> None:
    panels = [
        (
            labelled(score),
            [f"{s}_{score}" for s in ("val", "test", "personal_val", "personal_test", "unseen")],
        ),
        ("loss", ["val_loss", "test_loss", "train_loss"]),
    ]
    with figure((8, 3.2), *paths) as drawn:
        for axes, (title, keys) in zip(drawn.subplots(1, 2), panels, strict=True):
            for key, colour, dashes in zip(
                keys, COLOURS, ("--", "-", ":", "-.", "-"), strict=False
            ):
                lines = [line for line in metrics if line.get(key) is not None]
                if lines:
                    axes.plot(
                        [line["round"] for line in lines],
                        [line[key] * scale_of(key) for line in lines],
                        dashes,
                        color=colour,
                        marker="." if len(lines) < 30 else "",
                        label=key.removesuffix(f"_{score}").removesuffix("_loss").replace("_", " "),
                    )
            axes.set(xlabel="round", ylabel=title)
            axes.grid()
            whole_ticks(axes.xaxis)
            if axes.lines:
                axes.legend()
