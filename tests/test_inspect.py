"""The data summary, and the warnings about results that only look right."""

import json
import sys
import types
from pathlib import Path

import made_up
import numpy as np
import pytest
import shapes
import tiny
import yaml
from pictures import fill

import flwr_baselines
from flwr_baselines import InputError, cli
from flwr_baselines.config import objects
from flwr_baselines.datasets.common import rules


def test_every_file_row_and_column_is_accounted_for():
    rows = made_up.patients(50)
    rows[3]["ill"] = ""
    columns = [*made_up.FEATURES, "ill", "old"]
    made_up.write("d/loans_train.csv", [*rows[:40], dict.fromkeys(columns, "")], columns)
    made_up.write("d/loans_test.csv", rows[40:], columns)
    Path("d/README.md").touch()
    summary = flwr_baselines.inspect(
        made_up.config("classification", {"data": {"root": "d", "ignore": "old"}})
    )
    assert [(Path(f["path"]).name, f["role"], f["rows"]) for f in summary["files"]] == [
        ("loans_train.csv", "train", 41),
        ("loans_test.csv", "test", 10),
        ("README.md", "left out", 0),
    ]
    reasons = {each["reason"]: each["rows"] for each in summary["rows"].pop("left_out")}
    assert summary["rows"] == {"read": 51, "used": 49}
    assert reasons == {"empty": 1, "an empty cell in the column ill": 1}
    assert [(c["name"], c["role"], c["kind"]) for c in summary["columns"]] == [
        ("site", "owner", "names"),
        ("age", "input", "numbers"),
        ("dose", "input", "numbers"),
        ("ward", "input", "3 categories"),
        ("ill", "target", "2 categories"),
        ("old", "left out", None),
    ]
    ill = [sum(row["ill"] == "yes" for row in own) for own in (rows[:40], rows[40:])]
    assert summary["classes"][1] == {"name": "yes", "train": ill[0], "test": ill[1]}
    dealt = summary["examples"]
    assert dealt["train"] + dealt["holdout"] + dealt["personal_test"] == 49
    ages = [row["age"] for row in rows[:40] if row["ill"]]
    first = summary["first_examples"][0]
    assert first["input"]["age"] == pytest.approx(
        (ages[0] - np.mean(ages)) / np.std(ages), abs=1e-3
    )
    assert (first["input"]["ward=a"], first["target"]) == (1, rows[0]["ill"])
    for guess in summary["guesses"]:
        section, _, key = guess["key"].rpartition(".")
        known = flwr_baselines.Config()
        assert key in type(getattr(known, section) if section else known).model_fields


def in_a_folder():
    for split in ("train", "test", "extra"):
        fill(f"d/{split}", ["cat", "dog"], 6, np.random.default_rng(len(split)))
    Path("d/train/cat/list.csv").touch()
    keys = {"data": {"name": "folder", "root": "d"}, "model": "lenet", "partition.keep": 1}
    return flwr_baselines.load_config(
        tiny.CONFIG, keys | {"partition.clients": 4, "partition.quantity_beta": None}
    )


CONFIGS = {
    **{task: lambda task=task: made_up.config(task) for task in made_up.TASKS},
    "masks": shapes.config,
    "digits": lambda: flwr_baselines.load_config(tiny.CONFIG),
    "folder": in_a_folder,
}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_command_shows_any_data_and_its_counts_add_up(name, capsys, monkeypatch):
    monkeypatch.setattr(cli, "show_own_log", lambda: None)
    monkeypatch.setattr(cli.runs, "LOGGERS", ())
    Path("c.yaml").write_text(yaml.safe_dump(CONFIGS[name]().model_dump()))
    assert not cli._exit_status(["inspect", "c.yaml", "--json"])
    summary = json.loads(capsys.readouterr().out)
    rows = summary["rows"]
    assert rows["read"] == rows["used"] + sum(each["rows"] for each in rows["left_out"]) > 0
    assert len(summary["first_examples"]) == 3 and not Path("runs").exists()
    assert not cli._exit_status(["inspect", "c.yaml"])
    assert f"{rows['read']:,} read, {rows['used']:,} used" in capsys.readouterr().out


def test_a_config_that_would_be_refused_still_shows_its_data():
    summary = flwr_baselines.inspect(made_up.config("text", {"model": "resnet18"}))
    assert "resnet18 is not for text" in summary["refused"]
    assert summary["first_examples"][0]["input"]["text"] == made_up.messages()[0]["text"]


def test_a_run_prints_and_stores_the_summary_and_its_warnings_reach_the_report(capsys):
    rows = [row | {"<b>id</b>": k} for k, row in enumerate(made_up.patients(200))]
    root = made_up.write("ids.csv", rows, [*made_up.FEATURES, "<b>id</b>", "ill"])
    config = made_up.config("classification", {"data.root": root, "rounds": 1})
    flwr_baselines.run(config, "out")
    assert (
        "Data: 200 of 200 rows used, 4 of 6 columns as inputs, 2 classes" in capsys.readouterr().out
    )
    (warning,) = tiny.resume("out", rounds=2)["warnings"]
    stored, shown = (
        json.loads(Path("out/data-summary.json").read_text()),
        flwr_baselines.inspect(config),
    )
    assert stored.items() < shown.items() and "first_examples" not in stored
    flwr_baselines.report("out", "report", progress=False)
    assert "<b>id</b> counts the rows" in warning
    assert "&lt;b&gt;id&lt;/b&gt; counts the rows" in Path("report/report.html").read_text()


def test_a_run_that_began_on_a_misread_goes_on_with_the_same_data(monkeypatch):
    for name, rows in (
        ("loans_train", made_up.patients(60)),
        ("loans_test", made_up.patients(30, 1)),
    ):
        made_up.write(f"d/{name}.csv", rows, ["age", "dose", "ill"])
    keys = {"data": {"root": "d", "owner": None}, "partition": {"kind": "natural", "clients": 2}}
    with rules.following(rules.SECOND):
        whole = made_up.run("classification", "whole", keys)
        made_up.run("classification", "out", keys | {"rounds": 1})
    assert tiny.resume("out", rounds=3)["weights_sha256"] == whole["weights_sha256"]
    assert (
        made_up.run("classification", "new", keys | {"partition.kind": "iid"})["data_sha256"]
        != whole["data_sha256"]
    )


def test_a_deadline_that_nobody_can_meet_is_refused_and_silence_is_warned_of():
    with pytest.raises(InputError, match=r"system.deadline: no client could ever answer in time"):
        tiny.run("late", {"system": {"speed": 10, "deadline": 0.1}})
    (warning,) = tiny.run("out", {"system.dropout": 1, "rounds": 2})["warnings"][-1:]
    assert warning.startswith("No client has ever answered")


def test_alie_without_any_effect_asks_for_a_scale():
    keys = {"partition.clients": 10, "clients_per_round": 10, "rounds": 1}
    for attack, warns in (
        ({"share": 0.2}, True),
        ({"share": 0.2, "scale": 1}, False),
        ({"share": 0.4}, False),
    ):
        summary = tiny.run(str(attack), keys | {"attack": {"name": "alie", **attack}})
        assert any("Set attack.scale" in warning for warning in summary["warnings"]) == warns


class Wrecking(flwr_baselines.FedAvg):
    def end_of_round(self, server_round, report):
        if server_round == 10:
            self.weights = {**self.weights, "head.weight": -self.weights["head.weight"]}


def test_a_run_that_ends_far_below_its_best_is_warned_of_and_marked():
    keys = {"rounds": 10, "data.augment": False, "client.lr": 0.2}
    assert (
        "ends far below its best"
        in tiny.run("runs/wrecked", keys | {"strategy": Wrecking})["warnings"][-1]
    )
    tiny.run("runs/sound", keys)
    statuses = {
        row["variant"]: row["status"]
        for row in flwr_baselines.report("runs", "report", progress=False)
    }
    assert statuses == {"sound": "finished", "wrecked": "1 of 1 ended far below their best"}


NOTEBOOK = """
from torch import nn
WIDTH, HP, CALLS = 8, {"drop": 0.1}, []

def make(classes):
    CALLS.append(classes)
    layers = nn.Linear(1024, WIDTH), nn.Dropout(HP["drop"]), nn.Linear(WIDTH, classes)
    return nn.Sequential(nn.Flatten(), *layers)
"""


@pytest.fixture
def notebook(monkeypatch):
    cells = types.ModuleType("__main__")
    exec(NOTEBOOK, vars(cells))
    monkeypatch.setitem(sys.modules, "__main__", cells)
    monkeypatch.setattr(objects, "_given", {})
    return vars(cells)


@pytest.mark.parametrize("edit", ["WIDTH = 9", "HP['drop'] = 0.5"])
def test_an_edited_global_never_gives_the_old_result(notebook, edit):
    keys = {"model.name": notebook["make"], "rounds": 1}
    sweep = {
        "base": tiny.CONFIG | {"model": {"name": notebook["make"]}, "rounds": 1},
        "variants": {"a": {}},
    }
    tiny.run("out", keys)
    assert tiny.run("out", keys | {"rounds": 2}, resume=True)["rounds"] == 2  # CALLS has grown.
    for _ in range(2):
        flwr_baselines.sweep(sweep, "swept", progress=False)
    assert len(list(Path("swept").glob("*/summary.json"))) == 1
    loaded = flwr_baselines.load_config(tiny.CONFIG, keys)

    exec(edit, notebook)
    with pytest.raises(InputError, match="has changed since this config was made"):
        flwr_baselines.run(loaded, "other")
    with pytest.raises(InputError, match="is not what the run in out began with"):
        tiny.run("out", keys | {"rounds": 3}, resume=True)
    flwr_baselines.sweep(sweep, "swept", progress=False)
    assert (
        len(
            {tiny.summary(p.parent)["weights_sha256"] for p in Path("swept").glob("*/summary.json")}
        )
        == 2
    )


def test_a_run_whose_function_was_named_without_its_dictionaries_resumes(notebook):
    tiny.run("out", keys := {"model.name": notebook["make"], "rounds": 1})
    ((name, kept),) = objects._given.items()
    assert kept.earlier_name != name
    Path("out/config.yaml").write_text(
        Path("out/config.yaml").read_text().replace(name, kept.earlier_name)
    )
    assert tiny.run("out", keys | {"rounds": 2}, resume=True)["rounds"] == 2
