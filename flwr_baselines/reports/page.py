"""report.html: one file, with no script and nothing to fetch."""

import base64
from collections.abc import Sequence
from html import escape
from pathlib import Path

from flwr_baselines.reports.formats import Cells
from flwr_baselines.reports.naming import MATH

MARK = '<meta name="generator" content="flwr-baselines">'

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; max-width: 76rem; padding: 0 1rem;
       color: #1b1b1b; background: #fff; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px; }
th, td { padding: .35rem .6rem; text-align: right; border-bottom: 1px solid #ddd; }
th { vertical-align: bottom; border-bottom: 2px solid #1b1b1b; }
td { white-space: nowrap; }
th:first-child, td:first-child { text-align: left; }
.warning { border-left: 4px solid #D55E00; background: #fdf1e8; padding: .4rem .8rem; }
.note { color: #555; font-size: 14px; }
summary { cursor: pointer; font-weight: 600; margin: .4rem 0; }
img { max-width: 100%; }
"""
_NOTE = (
    "Mean ± sample deviation over seeds. “At best val.” is the round with the best validation "
    "score. The target is reached when the mean curve first touches it. The worst decile is the "
    "mean hold-out accuracy of the worst tenth of the clients. The client spread and the worst "
    "client are of the clients' own test scores. ε is the largest of any seed."
)


def to_table(cells: Cells) -> str:
    def row(texts: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(text)}</{tag}>' for text in texts)}</tr>\n"

    body = "".join(row(texts, "td") for texts in cells[1:])
    return f"<table>\n<thead>{row(cells[0], 'th')}</thead>\n<tbody>\n{body}</tbody></table>"


def to_html(
    name: str,
    cells: Cells,
    warnings: Sequence[str],
    legend: str,
    sites: Sequence[tuple[str, Cells]],
    figures: Sequence[tuple[str, Path]],
) -> str:
    def of_sites(caption: str, own: Cells) -> str:
        summary = f"<summary>{escape(caption.replace(MATH, '$'))}</summary>"
        start = "<details open>" if len(sites) == 1 else "<details>"
        return f'{start}{summary}<div class="table">{to_table(own)}</div></details>'

    def figure(caption: str, path: Path) -> str:
        caption = caption.replace(MATH, "$")
        source = f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}"
        return f'<h2>{escape(caption)}</h2>\n<img alt="{escape(caption)}" src="{source}">'

    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        MARK,
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<title>{escape(name)}</title>\n<link rel="icon" href="data:,">\n<style>{_STYLE}</style>',
        f"<h1>{escape(name)}</h1>",
        *(f'<p class="warning">{escape(warning)}</p>' for warning in warnings),
        f'<div class="table">{to_table(cells)}</div>\n<p class="note">{_NOTE} {escape(legend)}</p>',
        *(of_sites(caption, own) for caption, own in sites),
        *(figure(caption, path) for caption, path in figures),
    ]
    return "\n".join([*lines, "</html>\n"])
