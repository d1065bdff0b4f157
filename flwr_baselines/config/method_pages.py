"""The manual's page for each method, for `make reference`.

A page joins the docstrings of the method's two files, its settings, and its sections of
differences.md.
"""

import ast
import re
from pathlib import Path

from flwr_baselines.config import catalogue
from flwr_baselines.config.values import describe

FOLDER = "docs/reference/methods"
_DIFFERENCES = "docs/reference/differences.md"
_HALVES = {"The server": "strategies/methods", "The clients": "clients/methods"}
_PARTS = ("sampler", "filter", "weighting", "optimizer", "terms")


def method_pages(root: Path) -> dict[str, str]:
    """The text of each page, by its path from the project's root."""
    return {f"{FOLDER}/{name}.md": _page(root, name) for name in catalogue.METHODS}


def _page(root: Path, name: str) -> str:
    method = catalogue.METHODS[name]
    blocks = [f"# `{name}`", "<!-- `make reference` writes this page. -->"]
    paper = re.sub(r"arXiv ([0-9.]+)", r"[\g<0>](https://arxiv.org/abs/\1)", method["paper"])
    blocks.append(f"{method['summary']} ({paper})." if paper else f"{method['summary']}.")
    blocks.append(f"```yaml\nstrategy: {name}\n```")
    for heading, folder in _HALVES.items():
        if (source := root / folder / f"{name}.py").exists():
            docstring = ast.get_docstring(ast.parse(source.read_text("utf-8"))) or ""
            link = f"The code is in [{folder}/{name}.py](../../../{folder}/{name}.py)."
            blocks += [f"## {heading}", *map(_as_markdown, docstring.split("\n\n")), link]
    blocks += ["## Settings", *_settings(name), "## Departures from the paper"]
    blocks += _departures(root, name)
    return "\n\n".join(blocks) + "\n"


def _as_markdown(paragraph: str) -> str:
    """An indented paragraph holds equations, which must keep their spacing."""
    if not paragraph.startswith(" "):
        return paragraph
    equations = re.sub(r"^ {4}", "", paragraph, flags=re.MULTILINE)
    return f"```text\n{equations}\n```"


def _settings(name: str) -> list[str]:
    method, blocks = catalogue.METHODS[name], []
    rows = [
        f"| `strategy.{key}` | {describe(schema.get('default', ''))} | {schema['description']} |"
        for key, schema in method["keys"].items()
        if key not in _PARTS
    ]
    if rows:
        blocks.append("\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows]))
    parts = [
        f"`{key}` (by default `{schema['default']}`)" if "default" in schema else f"`{key}`"
        for key, schema in method["keys"].items()
        if key in _PARTS
    ]
    if parts:
        blocks.append(f"You may choose these [parts](../../how-to/parts.md): {', '.join(parts)}.")
    if defaults := [f"`{key}: {describe(value)}`" for key, value in method["defaults"].items()]:
        blocks.append(f"The method also has these defaults: {', '.join(defaults)}.")
    return blocks or ["The method has no settings of its own."]


def _departures(root: Path, name: str) -> list[str]:
    text = (root / _DIFFERENCES).read_text("utf-8")
    sections = re.findall(r"^### (.*?)\n(.*?)(?=^#)", text, re.MULTILINE | re.DOTALL)
    own = [body.strip() for heading, body in sections if f"`{name}`" in heading]
    return [
        *(re.sub(r"\]\((?!http)", "](../", body) for body in own),
        "[Where we differ](../differences.md#all-methods) says how all methods treat buffers.",
    ]
