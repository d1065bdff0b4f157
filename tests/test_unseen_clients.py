"""`partition.unseen`: clients that never train, and are scored apart."""

import json
from pathlib import Path

import made_up
import numpy as np
import pytest
import tiny
from processes import ends

import flwr_baselines
from flwr_baselines import InputError
from flwr_baselines.datasets.images.digits import digits


@pytest.mark.parametrize("task", ["classification", "regression", "text", "next_token"])
def test_the_run_is_that_of_a_file_without_the_site_which_is_scored_as_new_data(task):
    make, columns, _ = made_up.TASKS[task]
    rows = make()
    for row in (row for row in rows if row["site"] == "north"):
        row |= (
            {"text": row["text"] + "§"} if "text" in row else {"age": 2 * row["age"], "ward": "z"}
        )
    parts = {"all": made_up.SITES, "rest": ["east", "south"], "north": ["north"]}
    files = {
        name: made_up.write(f"{name}.csv", [row for row in rows if row["site"] in sites], columns)
        for name, sites in parts.items()
    }
    keys = {"data.root": files["all"], "partition.unseen": "North", "clients_per_round": 3}
    found = made_up.run(task, "out", keys)
    wanted = made_up.run(task, "without", {"data.root": files["rest"]})
    assert found["weights_sha256"] == wanted["weights_sha256"]
    assert found["test_loss"] == pytest.approx(wanted["test_loss"])
    lines = tiny.lines("out", "clients.jsonl")
    assert [(line["client"], line["name"]) for line in lines] == [
        (0, "east"),
        (1, "south"),
        (None, "north"),
    ]
    assert lines[-1]["unseen_loss"] == found["unseen_loss"]
    if task != "next_token":  # There the site's test rows are cut into windows of their own.
        scored = flwr_baselines.evaluate("without", data=files["north"])["last"]
        assert found["unseen_loss"] == pytest.approx(scored["test_loss"], rel=1e-5)


def test_a_share_of_drawn_clients_has_no_part_in_the_normalisation():
    whole = tiny.run("whole", {"rounds": 1})
    summary = tiny.run("out", {"partition.unseen": 0.34, "rounds": 1})
    drawn, found = (json.loads(Path(n, "partition.json").read_text()) for n in ("whole", "out"))
    kept = [own for k, own in enumerate(drawn["clients"]) if str(k) not in found["unseen"]]
    assert found["clients"] == kept and len(kept) == 4 and "unseen_accuracy" not in whole
    rows = [row for own in found["unseen"].values() for row in own]
    pixels = np.delete(digits().arrays["x_train"], rows, axis=0) / 255
    saved = json.loads(Path("out/model.json").read_text())["preprocessing"]
    assert saved["mean"] == pytest.approx([pixels.mean()], abs=1e-12)
    said = flwr_baselines.load("out").predict(digits().arrays["x_train"][rows]).astype(int)
    assert summary["unseen_accuracy"] == np.mean(said == digits().labels[rows])


def test_drawn_clients_of_a_table_have_no_part_in_its_encoding():
    keys = {"partition": {"kind": "iid", "clients": 5, "unseen": [0, 3]}, "data.test": 0}
    made_up.run("classification", "out", keys)
    unseen = json.loads(Path("out/partition.json").read_text())["unseen"]
    ages = np.delete([row["age"] for row in made_up.patients()], unseen["0"] + unseen["3"])
    encoding = json.loads(Path("out/model.json").read_text())["preprocessing"]["encoding"]
    assert encoding["numbers"]["age"] == pytest.approx([ages.mean(), ages.std()])


@pytest.mark.slow
def test_one_result_on_ray_after_a_resume_and_from_the_saved_files(warm_ray):
    keys = {"partition.unseen": 0.3, "strategy": "scaffold"}
    wanted = tiny.run("plain", keys)
    tiny.run("resumed", keys | {"rounds": 1})
    for found in (
        tiny.resume("resumed", rounds=4),
        tiny.run("ray", keys | {"runtime.engine": "ray", "runtime.workers": 2}),
        flwr_baselines.run("plain/config.yaml", "again", progress=False),
        tiny.run("file", {"strategy": "scaffold", "partition.file": "plain/partition.json"}),
    ):
        assert all(found[key] == wanted[key] for key in ("weights_sha256", "unseen_loss"))
    assert flwr_baselines.evaluate("plain")["last"]["unseen_loss"] == wanted["unseen_loss"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"partition.unseen": "nord"}, "no client nord; did you mean north"),
        ({"partition.unseen": made_up.SITES}, "leaves none to train"),
        ({"partition.unseen": 1.5}, r"partition\.unseen"),
        ({"partition.unseen": "east", "strategy": "fedper"}, "under fedper a part of it is local"),
    ],
)
def test_what_cannot_be_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        made_up.run("classification", "out", keys)


def test_a_deployment_is_refused(deploy):
    assert "evaluate --data" in ends(deploy({"partition.unseen": 0.3}).server(), 2)


def own_rule(labels, clients, rng, unseen):
    return np.array_split(np.arange(len(labels) - unseen["last"]), clients)


def test_a_users_rule_keeps_its_own_key_of_that_name():
    partition = {"kind": own_rule, "clients": 4, "unseen": {"last": 5}}
    config = {**tiny.CONFIG, "partition": partition, "rounds": 1}
    assert "unseen_loss" not in flwr_baselines.run(config, "out", progress=False)
