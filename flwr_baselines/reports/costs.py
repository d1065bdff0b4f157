"""What runs have cost by the end of a round: rounds, simulated seconds, bytes or ε."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import fmean
from typing import Any

from flwr_baselines.reports.collect import Run

AXES = {"rounds": "round", "clock": "simulated seconds", "bytes": "MB sent", "epsilon": "ε"}


def costs(runs: Sequence[Run], kind: str, rounds: Iterable[int]) -> list[float] | None:
    """The cumulative cost at each of `rounds`, or None if any run lacks this kind of cost.

    The cost is the mean over the runs, except that ε is the maximum. A run that has stopped keeps
    its final cost.
    """
    if kind == "rounds":
        return list(rounds)
    each = [_by_round(run.metrics, kind) for run in runs]
    if not each or not all(each) or any(None in own for own in each):
        return None
    joined: Any = max if kind == "epsilon" else fmean
    return [joined(own[min(number, len(own)) - 1] for own in each) for number in rounds]


def _by_round(metrics: list[dict[str, Any]], kind: str) -> list[Any]:
    if kind == "bytes":
        return list(accumulate(line["bytes_up"] + line["bytes_down"] for line in metrics))
    return [line.get(kind) for line in metrics]
