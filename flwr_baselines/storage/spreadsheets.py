"""Writes rows as CSV or Markdown, escaping a user's text so it is not read as formula or markup."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

from flwr_baselines.config.values import describe
from flwr_baselines.host.terminal import readable

_PLAIN_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?")


def csv_lines(rows: Iterable[Iterable[Any]]) -> str:
    # The writer quotes a carriage return only if its own lines end in one.
    writer, lines = csv.writer(buffer := io.StringIO(), lineterminator="\r\n"), []
    for row in rows:
        buffer.seek(0)
        buffer.truncate()
        writer.writerow(map(_inert, row))
        lines.append(buffer.getvalue().removesuffix("\r\n") + "\n")
    return readable("".join(lines))


def _inert(value: Any) -> Any:
    """Prefixes an apostrophe to text that a spreadsheet would otherwise run as a formula."""
    if isinstance(value, dict | list | bool):
        value = describe(value)
    formula = isinstance(value, str) and value.lstrip(" ")[:1] in tuple("=+-@\t\r")
    return f"'{value}" if formula and not _PLAIN_NUMBER.fullmatch(value) else value


def to_markdown(cells: list[list[str]]) -> str:
    """Returns a Markdown table whose heading is the first row."""
    rows = [list(map(as_markdown_text, row)) for row in cells]
    rows.insert(1, ["---"] * len(rows[0]))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def as_markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", text)
