"""The wheel, the README, the generated files and the stored run: what a stranger meets first."""

import doctest
import inspect
import json
import logging
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import jsonschema
import manual
import pytest
import tiny
import torch
import yaml
from processes import ROOT
from safetensors.torch import load_file

import flwr_baselines
from flwr_baselines.assembly.refusals import page as compatibility
from flwr_baselines.cli import page as cli_page
from flwr_baselines.config import catalogue
from flwr_baselines.config.recipes import recipes
from flwr_baselines.config.reference import generated_files, json_schema
from flwr_baselines.host import extras
from flwr_baselines.storage.folder import FORMAT


def test_the_reference_and_the_schema_are_not_stale():
    further = {
        catalogue.FILE: catalogue.declared(),
        compatibility.PAGE: compatibility.compatibility_page(),
        cli_page.PAGE: cli_page.commands_page(),
    }
    for file, text in (generated_files(ROOT) | further).items():
        assert (ROOT / file).read_text("utf-8") == text, "run `make reference`"


def test_the_schema_accepts_the_recipes_and_a_saved_config_and_catches_slips():
    check = jsonschema.Draft202012Validator(json_schema())
    configs = [yaml.safe_load(path.read_text()) for path in recipes().values()]
    saved = flwr_baselines.load_config(tiny.CONFIG, {"model.dropout": 0}).model_dump()
    for config in (*configs, saved):
        if not isinstance(config.get("base"), str):
            check.validate(config.get("base", config))
    for slip in ("rouds: 5", "model: lenett", "partition: {alfa: 1}", "client: {lr: high}"):
        assert not check.is_valid(yaml.safe_load(slip)), slip


def test_the_architecture_page_maps_every_folder():
    page = (ROOT / "docs/explanations/architecture.md").read_text("utf-8")
    for package in ("benchmarks", "clients", "flwr_baselines", "partitions", "strategies"):
        for folder in {path.parent.relative_to(ROOT) for path in (ROOT / package).rglob("*.py")}:
            assert f"`{folder.as_posix().removeprefix('flwr_baselines/')}/`" in page
    assert len([*ROOT.glob("flwr_baselines/[!_]*.py")]) <= 6


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return folder, manual.install_wheel(folder)


def test_the_readme_runs_from_the_wheel_on_ray_beside_a_users_strategies_py(wheel):
    folder, environment = wheel
    (built,), (sdist,) = (list(folder.glob(f"dist/*.{kind}")) for kind in ("whl", "tar.gz"))
    with zipfile.ZipFile(built) as inside, tarfile.open(sdist) as sources:
        kernels = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("clients/**/*.[ch]")}
        data = {"clients/py.typed", "flwr_baselines/configs/schema.json", *kernels}
        assert kernels and data <= set(inside.namelist())
        assert {"LICENSE", "CITATION.cff"} <= {Path(name).name for name in sources.getnames()}
    recipes = folder / "site/flwr_baselines/configs"
    shutil.copy(recipes / "quickstart.yaml", recipes / "only-in-the-wheel.yaml")
    listing = subprocess.run(["flwr-baselines", "list"], env=environment, capture_output=True)
    assert b"only-in-the-wheel" in listing.stdout
    Path("strategies.py").write_text("raise RuntimeError('the wrong strategies')")
    assert "Ray worker" in manual.follow("README.md", environment)
    assert Path("runs/report/report.html").exists()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("tutorial", "promised"),
    [
        ("first-run", "runs/report/report.html"),
        ("compare-methods", "paper/results.tex"),
        ("write-a-method", "runs/mine/report.html"),
        ("three-sites", "predictions.csv"),
    ],
)
def test_each_tutorial_runs_from_the_wheel(wheel, tutorial, promised):
    manual.follow(f"docs/tutorials/{tutorial}.md", wheel[1])
    assert Path(promised).exists()


def test_the_examples_in_the_docstrings_run(monkeypatch):
    # A command that an earlier test ran in this process has left its log printing.
    monkeypatch.setattr(logging.getLogger("flwr_baselines"), "handlers", [])
    runner = doctest.DocTestRunner()
    for function in (flwr_baselines.run, flwr_baselines.load, flwr_baselines.load_config):
        (examples,) = doctest.DocTestFinder().find(function, globs={})
        failed, attempted = runner.run(examples)
        assert attempted and not failed


def test_every_public_name_has_a_docstring_of_its_own():
    named = {name: getattr(flwr_baselines, name) for name in flwr_baselines.__all__}
    documentable = {k: v for k, v in named.items() if inspect.isclass(v) or inspect.isfunction(v)}
    # A dataclass without a docstring gets its signature as one.
    assert not [k for k, v in documentable.items() if (v.__doc__ or f"{k}(").startswith(f"{k}(")]


def test_messages_name_the_libraries_that_the_extras_declare():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extra, named in extras.REQUIREMENTS.items():
        libraries = declared["optional-dependencies"][extra]
        assert list(named) == [each for each in libraries if not each.startswith(declared["name"])]


def test_the_version_is_the_same_everywhere():
    version = flwr_baselines.__version__
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == version
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == version
    assert f"\n## {version}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_stored_run_of_each_format_resumes_and_is_reported_on(number, caplog):
    shutil.copytree(ROOT / f"tests/stored/format-{number}", "old")
    stored = tiny.lines("old")
    (record,) = flwr_baselines.report("old", "report", progress=False)
    assert record["test_accuracy_mean"] == stored[-1]["test_accuracy"]
    assert flwr_baselines.evaluate("old")["last"]["test_loss"] == pytest.approx(
        stored[-1]["test_loss"]
    )
    assert flwr_baselines.resume("old", overrides={"rounds": 6}, progress=False)["rounds"] == 6
    assert tiny.lines("old")[: len(stored)] == stored and "rules" not in caplog.text
    # Other hardware has other last bits, so this is no comparison of hashes.
    flwr_baselines.run("old/config.yaml", "new", progress=False)
    resumed, fresh = (load_file(f"{out}/model.safetensors") for out in ("old", "new"))
    torch.testing.assert_close(resumed, fresh, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("number", "cause"),
    [(99, "format 99, from a newer"), (0, "is damaged"), ("2", "is damaged"), (None, "is damaged")],
)
def test_a_run_of_an_unknown_format_is_refused_with_the_cause(number, cause):
    shutil.copytree(ROOT / "tests/stored/format-1", "later")
    facts = Path("later/provenance.json")
    facts.write_text(json.dumps(json.loads(facts.read_text()) | {"format": number}))
    with pytest.raises(flwr_baselines.InputError, match=cause):
        flwr_baselines.resume("later")


@pytest.mark.slow
def test_a_few_random_kills_leave_no_trace():
    script = [sys.executable, "-m", "benchmarks.kills", "--kills=3", "--engines=local"]
    result = subprocess.run(script, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "3 kills" in result.stdout, result.stderr


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_gpu_check_runs_in_its_small_form():
    script = [sys.executable, "-m", "benchmarks.gpu_check", "--small"]
    result = subprocess.run(script, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for row in ("plain", "lanes", "fast", "flower"):
        assert re.search(rf"^{row}: [0-9.]+ ms a round", result.stdout, re.MULTILINE)
    assert "ok: lanes give the plain path's hash" in result.stdout
    assert "ok: two fast runs give one hash" in result.stdout
