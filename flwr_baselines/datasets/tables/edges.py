"""Reads a file of edges: each row has the ids of two clients that are linked."""

import re
from pathlib import Path

from flwr_baselines.config.yaml_reader import decode_text
from flwr_baselines.datasets.tables.cells import Dialect, Sheet
from flwr_baselines.datasets.tables.files import read_sheet, require_within_limit
from flwr_baselines.errors import InputError

_NUMBER = re.compile(r"[0-9]{1,9}(\.[0-9]*)?([eE][-+]?[0-9]{1,2})?")
# A spreadsheet's error, such as #N/A or #REF!, starts no comment.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")


def read_edges(path: Path, clients: int) -> list[tuple[int, int]]:
    """Returns the edges. The file may have a title, a header, and comments after #."""
    require_within_limit([path])
    edges: list[tuple[int, int]] = []
    rows = [(number, cells) for number, cells in _rows(path) if cells]
    first = next((place for place, (_, cells) in enumerate(rows) if _ids_in(cells[:2])), 0)
    for number, cells in rows[first:]:
        ids = _ids_in(cells)
        place = f"{path}, row {number}"
        if len(cells) != 2 or len(ids) != 2:
            shown = " ".join(cells)[:60]
            raise InputError(f"{place}: expected the ids of two clients, but found {shown!r}")
        if max(ids) >= clients:
            raise InputError(
                f"{place}: there is no client {max(ids)}; the ids are 0 to {clients - 1}"
            )
        edges.append((ids[0], ids[1]))
    return edges


def _ids_in(cells: list[str]) -> list[int]:
    """Returns the whole numbers among the cells, even if written as floats by NumPy's `savetxt`."""
    numbers = (float(cell) for cell in cells if _NUMBER.fullmatch(cell))
    return [int(number) for number in numbers if number.is_integer()]


def _rows(path: Path) -> list[tuple[int, list[str]]]:
    """Returns numbered rows, without empty cells or the {} that NetworkX puts after an edge."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".json", ".jsonl"):
        rows = _cells_of(read_sheet(path, Dialect(header=0)))
    else:
        lines = enumerate(decode_text(path.read_bytes()).splitlines(), 1)
        rows = [(n, re.split(r"""[\s,;|"']+""", _COMMENT.sub("", line))) for n, line in lines]
    return [(n, [cell for cell in cells if cell not in ("", "{}")]) for n, cells in rows]


def _cells_of(sheet: Sheet) -> list[tuple[int, list[str]]]:
    each = enumerate(sheet.rows.tolist())
    return [(n, [cells.text_in(row) for cells in sheet.columns.values()]) for row, n in each]
