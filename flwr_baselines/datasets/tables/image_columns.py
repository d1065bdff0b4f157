"""Finds a table's columns of image files: the input images, and their masks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from flwr_baselines.datasets.images.manifest import Packed
from flwr_baselines.datasets.tables import parsing
from flwr_baselines.datasets.tables.cells import Sheet
from flwr_baselines.errors import InputError, KeyProblem

_IMAGE = r"(?i)\.(png|jpe?g|bmp|gif|tiff?|webp|p[bgp]m)$|^$"


def holds_images(sheets: Sequence[Sheet], name: str) -> bool:
    """Whether each cell of the column is an image file's name, or holds such a file."""
    if name in sheets[0].packed:
        return True
    first = sheets[0].columns[name]
    if not pc.all(pc.match_substring_regex(first.texts[:10], _IMAGE)).as_py() or first.empty.all():
        return False
    columns = (sheet.columns[name] for sheet in sheets)
    return all(
        np.asarray(pc.match_substring_regex(c.texts, _IMAGE))[c.codes].all() for c in columns
    )


def image_column(sheets: Sequence[Sheet], names: Sequence[str]) -> str | None:
    """Returns which of these columns holds images, if any. More than one is an error."""
    found = [name for name in names if holds_images(sheets, name)]
    if len(found) > 1:
        raise KeyProblem("data.ignore", f"{' and '.join(found)} hold images; name all but one here")
    return next(iter(found), None)


def files_in_column(sheet: Sheet, name: str, folder: Path) -> list[Any]:
    """Returns each row's image: a path relative to `folder`, or a `Packed` file."""
    if name in sheet.packed:
        files: list[Any] = []
        for row, cell in zip(sheet.rows, sheet.packed[name].to_pylist(), strict=True):
            raw, path = (cell or {}).get("bytes"), (cell or {}).get("path")
            where = f"{sheet.source}, row {row}"
            files.append(folder / path if path and not raw else Packed(raw or b"", where))
        return files
    listed = parsing.as_text([sheet], name)
    paths = np.array([folder / text.replace("\\", "/") for text in listed.values], object)
    if (absent := np.array([not path.is_file() for path in paths])[listed.codes]).any():
        missing = paths[listed.codes[absent.argmax()]]
        raise InputError(f"{sheet.place(absent, name)}: there is no file {missing}")
    return list(paths[listed.codes])
