"""Finds the owner of each row of a table, from a column or from the file that the row is in."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from flwr_baselines.datasets.common.columns import Column
from flwr_baselines.datasets.common.dataset import TEST, TRAIN
from flwr_baselines.datasets.common.names import in_class_order, lookalikes
from flwr_baselines.datasets.records import NOBODY
from flwr_baselines.datasets.tables import parsing
from flwr_baselines.datasets.tables.cells import Part
from flwr_baselines.errors import InputError, KeyProblem, suggest


def owner_names(parts: Sequence[Part], name: str | None) -> Column | None:
    each = []
    if name is None and all(part.site is None for part in parts):
        return None
    for part in parts:
        sheet = part.sheet
        if name is not None and name in sheet.columns:
            each.append(own := parsing.as_owners([sheet], name))
            if part.use != TEST and own.lacks.any():
                raise InputError(
                    f"{sheet.place(own.lacks, name)}: is empty, so the row has no owner"
                )
        elif part.site is None and part.use != TEST:
            hint = suggest(name or "", list(sheet.columns)[:30])
            raise KeyProblem("data.owner", f"{sheet.source} has no column {name}; {hint}")
        else:
            each.append(
                Column(np.array([part.site or ""], object), np.zeros(len(sheet.rows), np.int8))
            )
    return parsing.joined([own.values for own in each], [own.codes for own in each])


def doubts_about(owned: Column) -> list[str]:
    alike = lookalikes(owned.present())
    return [f"The owners {alike} are spelt almost alike, but are not one client."] if alike else []


def client_names(owned: Column, uses: NDArray[np.int8]) -> list[str]:
    """Returns the clients' names in order. An owner with only test rows is not a client."""
    return in_class_order(owned.at(uses == TRAIN).present())


def numbered(owned: Column, uses: NDArray[np.int8], source: str) -> NDArray[np.int32]:
    """Returns each row's owner as an index into `client_names`."""
    number = {name: index for index, name in enumerate(client_names(owned, uses))}
    owners: NDArray[np.int32] = np.array([number.get(n, NOBODY) for n in owned.values], np.int32)[
        owned.codes
    ]
    if (stray := (owners == NOBODY) & (uses != TEST)).any():
        raise InputError(f"{source}: {owned.at(stray).cells()[0]} has no training rows")
    return owners
