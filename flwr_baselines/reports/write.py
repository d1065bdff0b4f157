"""A whole report, written to a folder and shown in the terminal."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rich import box
from rich import table as rich
from rich.console import Console
from rich.text import Text

from flwr_baselines.host import notebook
from flwr_baselines.host.terminal import readable
from flwr_baselines.reports import formats, latex, page, sites
from flwr_baselines.reports.collect import collect
from flwr_baselines.reports.figures.comparison import draw_all
from flwr_baselines.reports.figures.style import MOST_PANELS
from flwr_baselines.reports.options import check_options
from flwr_baselines.reports.paper import for_a_paper
from flwr_baselines.reports.table import Record, Table, build_table
from flwr_baselines.storage.files import write_whole
from flwr_baselines.storage.folder import require_absent, writable
from flwr_baselines.storage.spreadsheets import as_markdown_text, to_markdown

_log = logging.getLogger(__name__)


def require_free_for_report(out: Path) -> None:
    """Refuse to overwrite files in `out`, unless they belong to an earlier report."""
    html, by_client = out / "report.html", out / "clients.csv"
    if not (by_client.is_file() and by_client.read_bytes().startswith(b"variant,")):
        require_absent(by_client)
    if not (html.is_file() and page.MARK.encode() in html.read_bytes()[:200]):
        require_absent(
            html,
            out / "figures",
            *(out / f"results.{end}" for end in ("csv", "md", "tex")),
        )


def write_report(
    folders: Sequence[Path], out: Path, given: Mapping[str, Any], shown: bool
) -> list[Record]:
    groups, stored = collect(folders)
    variants = list(dict.fromkeys(group.variant for group in groups))
    if stored.get("baseline") not in variants:
        stored = {**stored, "baseline": None}
    stored = {**stored, "highlight": [n for n in stored.get("highlight", ()) if n in variants]}
    options = check_options(stored | {k: v for k, v in given.items() if v is not None}, variants)
    require_free_for_report(out)
    table = build_table(groups, options)
    cells, name = (
        formats.for_people(table),
        readable(", ".join(folder.resolve().name for folder in folders)),
    )
    legend = formats.legend(table)
    html = partial(page.to_html, name, cells, table.warnings, legend, _tables_of_sites(table))
    with writable(out):
        # The page comes first, since it is what marks the other files as ours.
        out.mkdir(parents=True, exist_ok=True)
        write_whole(out / "report.html", html([]))
        write_whole(out / "results.csv", formats.to_csv(table))
        write_whole(
            out / "results.md",
            to_markdown(cells) + (f"\n{as_markdown_text(legend)}\n" if legend else ""),
        )
        write_whole(out / "results.tex", latex.to_latex(*for_a_paper(table), legend))
        if by_client := sites.to_csv(groups):
            write_whole(out / "clients.csv", by_client)
        else:
            (out / "clients.csv").unlink(missing_ok=True)
        figures = draw_all(table, out / "figures")
        write_whole(out / "report.html", html(figures))
    for warning in table.warnings:
        _log.warning("%s", warning)
    if shown and notebook.in_notebook():
        notebook.show_html(page.to_table(cells))
        for _, path in figures[:1]:
            notebook.show_picture(path)
    elif shown:
        _show(cells)
        if legend:
            print(legend)
    if shown:
        print(
            f"The report is {readable(out / 'report.html')}; the tables and figures are beside it"
        )
    return table.records


def _tables_of_sites(table: Table) -> list[tuple[str, formats.Cells]]:
    """A table of clients, with its caption, for the first seed of each of the first rows."""
    found = []
    for group in table.groups:
        for run in filter(sites.has_sites, group.counted[:1]):
            count, whose = (
                len(run.client_lines),
                f"{table.names.row(group)}, seed {run.config.seed}",
            )
            which = (
                f"{sites.MOST_SHOWN} of {count:,} clients"
                if count > sites.MOST_SHOWN
                else "Each client"
            )
            found.append((f"{which}: {whose}", formats.plain(sites.for_people(run))))
    return found[:MOST_PANELS]


def _show(cells: formats.Cells) -> None:
    """Print the table, wrapping headings but never numbers.

    A narrow terminal then folds a long line instead of cutting it off.
    """
    shown = rich.Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    widths = []
    for index, (heading, *texts) in enumerate(zip(*cells, strict=True)):
        widths.append(max(len(text) for text in (*heading.split(), *texts)))
        shown.add_column(Text(heading), justify="right" if index else "left", width=widths[-1])
    for row in cells[1:]:
        shown.add_row(*map(Text, row))
    Console(width=sum(widths) + 3 * len(widths) + 2).print(shown)
