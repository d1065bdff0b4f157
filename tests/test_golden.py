"""Every method still computes what the first release did, bit for bit."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
from golden import cases
from processes import ROOT

from flwr_baselines import registry

RELEASE = "ff40438"
RECORD = json.loads((ROOT / f"tests/golden/{RELEASE}.json").read_text())


@cache
def rerun_release(folder):
    """Other hardware or versions have other last bits, so there the release itself must say."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        return None
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT / 'tests'}"}

    def python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, env=environment, cwd=folder, text=True)

    imported = python("-c", "import flwr_baselines; print(flwr_baselines.__file__)")
    assert Path(imported.strip()).is_relative_to(folder)
    return json.loads(python(cases.__file__))


@pytest.mark.parametrize("name", cases.CASES)
def test_the_result_is_the_first_releases(name, tmp_path_factory):
    found, expected = cases.outcome(name), RECORD
    if found != RECORD["cases"][name]:
        expected = rerun_release(tmp_path_factory.getbasetemp() / RELEASE) or RECORD
        if expected["machine"] != cases.machine():
            pytest.skip(f"recorded on another machine, and this clone lacks the commit {RELEASE}")
    assert found == expected["cases"][name]


def test_every_method_has_a_golden_case():
    assert set(registry.METHODS) <= set(RECORD["cases"]) == set(cases.CASES)
