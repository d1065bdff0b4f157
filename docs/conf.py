"""Sphinx's settings for `make docs`. It reads from the project's root, to include the README."""

import re
from pathlib import Path
from typing import Any

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx

import flwr_baselines
from flwr_baselines import registry

project = "flwr-baselines"
release = flwr_baselines.__version__
html_title = project
html_theme = "furo"
html_show_copyright = False
html_copy_source = False

root_doc = "README"
include_patterns = ["*.md", "docs/**"]
exclude_patterns = [".*", "build", "data", "runs", "site", "tests"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
smartquotes = False  # It would turn the two hyphens of an option into a dash.
html_math_renderer = "mathml"

default_role = "code"
add_module_names = False
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

_INTERFACE = (Path(__file__).parents[1] / "tests/public-interface.txt").read_text("utf-8")
_PUBLIC_NAMES = set(re.findall(r"^(?:class |\w+\.)?(\w+)(?:\(|$)", _INTERFACE, re.MULTILINE))


def _toctree(pages: list[str], caption: str = "") -> str:
    options = [":hidden:", f":caption: {caption}"] if caption else [":hidden:"]
    return "\n".join(["\n```{toctree}", *options, "", *pages, "```\n"])


def _add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """Makes the sidebar from the sections of docs/README.md, so that no page needs a toctree."""
    if page == root_doc:
        contents = (app.srcdir / "docs/README.md").read_text("utf-8")
        source[0] += _toctree(["docs/README"])
        for section in contents.split("\n## ")[1:]:
            links = re.findall(r"^- \[.*?\]\((.*?)\.md\)", section, re.MULTILINE)
            source[0] += _toctree([f"docs/{link}" for link in links], section.partition("\n")[0])
    elif page == "docs/reference/methods":
        source[0] += _toctree([f"methods/{name}" for name in registry.METHODS])
    elif page == "docs/reference/api":
        source[0] += _toctree(re.findall(r"\]\((api/\w+)\.md\)", source[0]))


def _is_internal(app: Sphinx, kind: str, name: str, *_: Any) -> bool | None:
    """Some members have plain names only because other files use them."""
    return None if name in _PUBLIC_NAMES else True


def _write_mathml(writer: Any, node: nodes.Element) -> None:
    """Browsers draw MathML themselves, so the site needs no script from elsewhere."""
    display = "block" if isinstance(node, nodes.math_block) else "inline"
    writer.body.append(convert(node.astext(), display=display))
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (_write_mathml, None), (_write_mathml, None))
    app.connect("source-read", _add_navigation)
    app.connect("autodoc-skip-member", _is_internal)
