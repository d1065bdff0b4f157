"""Figures about the single clients of a run."""

from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np

from flwr_baselines.reports.collect import Run
from flwr_baselines.reports.figures.style import (
    COLOURS,
    class_map,
    figure,
    grouped,
    shortened,
    whole_ticks,
)


def draw_client_accuracy(run: Run, *paths: Path, title: str = "") -> None:
    """Grey where a client holds out no example of a class."""
    has_global = "val_accuracy" in run.evaluations[-1]
    scored = "the global model" if has_global else "each client's own model"
    panels = {scored: ("examples", "correct")}
    if "own_examples" in run.clients[0]:
        panels["the model that each client last trained"] = "own_examples", "own_correct"
    order = grouped(np.array([client["train"] for client in run.clients]))
    names = [own[k] for k in order] if (own := run.client_names) else []
    colours = mpl.colormaps["viridis"].with_extremes(bad="#ebebeb")
    with figure((7, 0.6 + 2.5 * len(panels)), *paths, title=title) as drawn:
        grid = drawn.subplots(len(panels), squeeze=False)[:, 0]
        for axes, (model, keys) in zip(grid, panels.items(), strict=True):
            examples, correct = (np.array([client[key] for client in run.clients]) for key in keys)
            shares = np.ma.masked_where(examples == 0, 100 * correct / examples.clip(1))
            image = class_map(
                axes, shares[order], run.facts["classes"], names, cmap=colours, vmin=0, vmax=100
            )
            axes.set_title(f"Under {model}")
        drawn.colorbar(image, ax=list(grid), label="hold-out accuracy (%); grey: no example")


def draw_bandit(run: Run, *paths: Path, title: str = "") -> None:
    draws, kept = (
        np.array([client[key] for client in run.clients]) for key in ("draws", "rewards")
    )
    order = np.lexsort((-kept, -draws))
    edges = np.arange(len(order) + 1) - 0.5
    with figure((7, 3), *paths, title=title) as drawn:
        axes = drawn.subplots()
        axes.stairs(draws[order], edges, fill=True, color="#c6dbef", label="drawn")
        axes.stairs(kept[order], edges, fill=True, color=COLOURS[0], label="kept by the filter")
        if bad := [place for place, k in enumerate(order) if run.clients[k].get("attacker")]:
            axes.plot(bad, draws[order][bad], "x", color=COLOURS[6], ms=4, label="attackers")
        if noisy := [place for place, k in enumerate(order) if run.clients[k].get("noisy")]:
            axes.plot(noisy, draws[order][noisy], "v", color=COLOURS[1], ms=4, label="wrong labels")
        axes.set(xlabel="clients, the most often drawn first", ylabel="rounds", xlim=edges[[0, -1]])
        whole_ticks(axes.xaxis)
        whole_ticks(axes.yaxis)
        if len(order) <= 30:
            names = run.client_names or list(map(str, range(len(order))))
            turned: Any = {"rotation": 45, "ha": "right"} if run.client_names else {}
            axes.set_xticks(range(len(order)), [shortened(names[k], 16) for k in order], **turned)
        drawn.legend(loc="outside lower right", ncols=4)
