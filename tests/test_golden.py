"""Every method still computes what the first release did, bit for bit."""

import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import pytest
from golden import cases, later
from processes import ROOT

from flwr_baselines import registry
from flwr_baselines.sweeps.cells import prepare
from flwr_baselines.sweeps.plan import read_plan

RELEASE = "ff40438"
RECORD = json.loads((ROOT / f"tests/golden/{RELEASE}.json").read_text())
# The same release on further processors, which saves running it there.
RECORDS = [json.loads(path.read_text()) for path in ROOT.glob(f"tests/golden/{RELEASE}*.json")]
# An ETF frame of 10 × 10 floats; a batch norm's four vectors of four, and its counter;
# the second name of a linear layer of 10 × 10.
UNCOUNTED_BYTES = {"fedetf": 400, "stacked etf": 400, "frozen": 4 * 16 + 8, "tied": 440}


@cache
def release_in(folder):
    """The release's source, or None if this clone lacks the commit."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", RELEASE], capture_output=True)
    if archive.returncode:
        return None
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    imported = output_under(folder, "-c", "import flwr_baselines; print(flwr_baselines.__file__)")
    assert Path(imported.strip()).is_relative_to(folder)
    return folder


@cache
def output_under(source, *arguments):
    environment = os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{ROOT / 'tests'}"}
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, env=environment, cwd=scratch, text=True)


@pytest.fixture
def release(tmp_path_factory):
    return lambda: release_in(tmp_path_factory.getbasetemp() / RELEASE)


@pytest.mark.parametrize("name", cases.CASES)
def test_the_result_is_the_first_releases(name, release):
    found = cases.outcome(name, UNCOUNTED_BYTES.get(name, 0))
    expected = next((each for each in RECORDS if each["machine"] == cases.machine()), RECORD)
    if found != expected["cases"][name]:
        # Other hardware or versions have other last bits, so there the release itself must say.
        expected = json.loads(output_under(release(), cases.__file__)) if release() else RECORD
        if expected["machine"] != cases.machine():
            pytest.skip(f"recorded on another machine, and this clone lacks the commit {RELEASE}")
    assert found == expected["cases"][name]


def test_a_script_for_the_first_release_prints_what_it_did(release):
    script = ROOT / "tests/golden/first_release_script.py"
    found = output_under(ROOT, script)
    assert len(set(found.splitlines())) == 4
    if release():
        assert found == output_under(release(), script)


def test_a_sweep_names_its_runs_as_the_first_release_did():
    """Else it would run them all again."""
    ucb = {"name": "fedadam", "lr": 1, "sampler": {"name": "ucb", "prior": 1}, "filter": "loss"}
    base = {"extends": "quickstart", "runtime": {"engine": "ray", "batch_clients": 2}, "rounds": 2}
    moon = {"strategy": {"name": "moon", "mu": 5}, "data.mean": 1, "client.lr": 1}
    sweep = {"base": base, "variants": {"a": {"strategy": ucb}, "b": moon}}
    Path("s.yaml").write_text(json.dumps(sweep))
    names = [setting.run_name(0) for row in prepare(read_plan("s.yaml", {})) for setting in row]
    assert names == ["a,seed=0,d2adefe6", "b,seed=0,5ee71c62"]


def test_every_method_has_a_golden_case():
    assert set(registry.METHODS) - set(later.CASES) <= set(RECORD["cases"]) == set(cases.CASES)


@pytest.mark.parametrize("name", later.CASES)
def test_what_came_after_the_first_release_computes_what_it_first_did(name):
    records = (
        json.loads(path.read_text()) for path in sorted(ROOT.glob("tests/golden/later-*.json"))
    )
    *_, record = (each for each in records if name in each["cases"])
    found, expected = later.outcome(name), record["cases"][name]
    losses = {key: value for key, value in expected.items() if key.endswith("_loss")}
    assert losses and {key: found[key] for key in losses} == pytest.approx(losses, rel=1e-3)
    if record["machine"] == cases.machine():
        assert expected.items() <= found.items()
