"""Reads a table of measured device speeds or bandwidths, with one device in each row."""

import logging
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from flwr_baselines.datasets.tables.cells import Dialect, column_key
from flwr_baselines.datasets.tables.files import read_sheet, require_within_limit
from flwr_baselines.datasets.tables.parsing import as_numbers
from flwr_baselines.datasets.tables.spare_rows import drop_spare_rows
from flwr_baselines.errors import InputError

_log = logging.getLogger(__name__)


def read_devices(path: Path, name: str, otherwise: str | None = None) -> NDArray[np.float64]:
    """Returns the numbers in the column `name`, or in `otherwise` if there is no such column."""
    require_within_limit([path])
    try:
        if (name := column_key(name)) not in (
            sheet := read_sheet(path, Dialect(named=[name]))
        ).columns:
            raise InputError(f"{path} has no column {name}")
    except InputError:
        if otherwise is None:
            raise
        return read_devices(path, otherwise)
    for note in drop_spare_rows(sheet):
        _log.warning("%s", note)
    column = as_numbers([sheet], name, None)
    if column is None or not len(rates := column.values[column.codes]):
        raise InputError(f"{path} has no numbers in its column {name}")
    if (bad := ~(rates >= 1e-9)).any():
        raise InputError(f"{sheet.place(bad, name)}: a device needs a number above 0")
    return np.asarray(rates, np.float64)
