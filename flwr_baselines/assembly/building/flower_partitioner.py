"""Adapts a partitioner from flwr-datasets to our partition rules."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from flwr_baselines.config import plugins
from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.common.dataset import Labels
from flwr_baselines.errors import KeyProblem, suggest
from flwr_baselines.host import extras
from partitions.partition import Rule
from partitions.sizes import Indices

_ROW = "__row__"


def is_partitioner(target: Any) -> bool:
    bases = getattr(target, "__mro__", type(target).__mro__)
    return any(base.__module__.startswith("flwr_datasets.") for base in bases)


def as_rule(
    target: Any, given: Mapping[str, Any], alpha: float, columns: Mapping[str, Column]
) -> Rule:
    """Wraps a flwr-datasets partitioner as a partition rule.

    The partitioner sees the examples shuffled, with their class in the column `label`. It may also
    partition by any of `columns`.
    """

    def deal(labels: Labels, clients: int, rng: np.random.Generator) -> list[Indices]:
        offered = {"num_partitions": clients, "partition_by": "label", "alpha": alpha}
        offered["seed"] = int(rng.integers(2**31))
        made = plugins.construct(target, "partition", given, offered)
        wanted = getattr(made, "_partition_by", None) or getattr(made, "partition_by", "label")
        order, key = rng.permutation(len(labels)), wanted.casefold()
        if key not in (*columns, "label"):
            hint = suggest(wanted, ["label", *columns][:30])
            raise KeyProblem("partition.partition_by", f"there is no column {wanted}; {hint}")
        cells = columns[key].cells() if key in columns and key != "label" else labels
        if cells.dtype.kind == "f" and not (cells % 1).any():
            cells = cells.astype(np.int64)
        table = {_ROW: order, "label": labels[order], wanted: cells[order].tolist()}
        made.dataset = extras.require("datasets", "partition.kind").Dataset.from_dict(table)
        with warnings.catch_warnings(action="ignore"):  # It warns about every draw that it retries.
            if made.num_partitions != clients:
                problem = f"is {clients}, but this partitioner makes {made.num_partitions}"
                raise KeyProblem("partition.clients", problem)
            return [np.array(made.load_partition(k)[:][_ROW], np.int64) for k in range(clients)]

    return deal
