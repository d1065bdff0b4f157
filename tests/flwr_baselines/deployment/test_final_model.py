"""What each side of a deployment has when the run is over."""

import csv
from pathlib import Path

import made_up
import numpy as np
import pytest
import tiny
import yaml
from processes import ends, forked

import flwr_baselines
from flwr_baselines import InputError

COLUMNS = made_up.TASKS["classification"][1]


def deployed(deploy, keys):
    """Three sites with their own files, and a server without data."""
    deployment, sites = deploy(), []
    config = made_up.config("classification", keys).model_dump()
    Path(deployment.config).write_text(yaml.safe_dump(config))
    server = deployment.server("--set", "data.name=none")
    for k, site in enumerate(made_up.SITES):
        rows = [row for row in made_up.patients() if row["site"] == site]
        own = ["--data", made_up.write(f"{site}.csv", rows, COLUMNS), "--state", site]
        sites.append(deployment.client(str(k), *own, "--name", site))
    ends(server)
    said = [ends(site) for site in sites]
    folders = [next(Path(site).glob("*/model.json")).parent for site in made_up.SITES]
    assert all(f"final model in {folder}" in own for folder, own in zip(folders, said, strict=True))
    return folders


def test_each_site_keeps_the_final_model_and_the_report_names_it(deploy):
    keys = {"privacy": {"level": "example", "noise_multiplier": 1.0, "clip": 1.0}}
    folders = deployed(deploy, keys)
    wanted = flwr_baselines.load("out").predict_proba("t.csv")
    for folder in folders:
        np.testing.assert_array_equal(flwr_baselines.load(folder).predict_proba("t.csv"), wanted)
    with forked("evaluate", "out") as alone:
        assert "is at its sites. Give labelled data with --data" in ends(alone, 2)
    assert flwr_baselines.evaluate("out", data="t.csv")["last"]["test_examples"] == 90
    flwr_baselines.report("out", "report", progress=False)
    with Path("report/clients.csv").open() as file:
        rows = list(csv.DictReader(file))
    holdings = yaml.safe_load(Path("out/sites.json").read_text())["clients"]
    assert [(r["name"], int(r["size"])) for r in rows] == [
        (h["name"], h["examples"]) for h in holdings
    ]
    assert [row["name"] for row in rows] == made_up.SITES and all(r["test_accuracy"] for r in rows)
    assert max(float(row["epsilon"]) for row in rows) == tiny.summary("out")["epsilon"]


def test_a_sites_own_model_is_the_simulations_and_inherited_weights_agree_too(deploy):
    other = made_up.write("other.csv", made_up.patients(60, seed=5), COLUMNS)
    made_up.run("classification", "first", {"data.root": other})
    keys = {"strategy": "fedper", "model.weights": "first/model.safetensors"}
    made_up.run("classification", "simulated", keys)
    for site, folder in zip(made_up.SITES, deployed(deploy, keys), strict=True):
        found, wanted = (flwr_baselines.load(run, client=site) for run in (folder, "simulated"))
        np.testing.assert_array_equal(found.predict_proba("t.csv"), wanted.predict_proba("t.csv"))
    with pytest.raises(InputError, match="stays at its site"):
        flwr_baselines.load("out", client="east")
