"""The source's shape: no circles of imports, and no private name outside its file."""

import ast
import graphlib
import inspect
import re

import grimp
from processes import ROOT

from strategies.round import run_round

PACKAGES = ("clients", "flwr_baselines", "partitions", "strategies")


def sources():
    paths = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    return {path: ast.parse(path.read_text("utf-8")) for path in paths}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_file_imports_another_in_a_circle():
    """grimp also sees the imports under TYPE_CHECKING and inside functions."""
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200


def test_no_file_imports_a_private_name_of_another():
    found = [
        f"{path.name}: {alias.name}"
        for path, tree in sources().items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith(PACKAGES)
        for alias in node.names
        if is_private(alias.name)
    ]
    assert not found


def test_no_class_uses_a_private_name_that_it_inherits_from_another_file():
    """ruff's SLF001 lets anything pass that is reached through `self`."""
    found = []
    for path, tree in sources().items():
        nodes = list(ast.walk(tree))
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        defined |= {node.id for node in nodes if isinstance(node, ast.Name)}
        defined |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        on_self = {node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls")}
        found += [f"{path.name}: {name}" for name in on_self - defined if is_private(name)]
    assert not found


def test_the_manual_shows_the_round_and_links_each_stage_to_one_file():
    page, source = (
        (ROOT / "docs/explanations/round.md").read_text("utf-8"),
        inspect.getsource(run_round),
    )
    assert f"```python\n{source}```" in page
    stages = re.findall(r"(\d+)\. \w", " ".join(re.findall("# .*", source)))
    rows = re.findall(r"^\| (\d+)\. .*?\[.*?\]\((\S+\.py)\)", page, re.MULTILINE)
    assert stages and [number for number, _ in rows] == stages
    assert all((ROOT / "docs/explanations" / link).is_file() for _, link in rows)
