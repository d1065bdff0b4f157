"""Every task under every method, in every runtime, at sites with their own files: one hash."""

import csv
import json
from pathlib import Path

import made_up
import pytest
import tiny
import torch
import yaml
from processes import ends

import flwr_baselines
from flwr_baselines import InputError, registry

BY_CLASS = ("fedetf", "fedlc", "fedrs", "fedntd", "ccvr", "fedrod", "fedproto")
BY_CLASS += ("fedgh", "fedtgp", "feddf", "fedmd")
REFUSED = {(m, task) for m in BY_CLASS for task in ("multilabel", "regression", "next_token")}
REFUSED |= {
    ("moon", "next_token"),
    ("feddecorr", "next_token"),
    *(("fedbn", task) for task in made_up.TASKS),
}
# That task's model is a head alone.
REFUSED |= {(method, "multilabel") for method in ("fedrep", "fedbabu", "lg_fedavg")}


@pytest.mark.parametrize(
    "task",
    [
        "regression",
        "next_token",
        pytest.param("multilabel", marks=pytest.mark.slow),
        pytest.param("text", marks=pytest.mark.slow),
    ],
)
def test_every_method_trains_and_resumes_or_is_refused(task):
    for method in (name for name in registry.METHODS if name not in tiny.LORA):
        overrides = {"strategy": method, "rounds": 2, "evaluation.every": 0}
        overrides |= {
            "partition.server_per_class": int(method in ("fedca", "fedcm", "feddf", "fedmd"))
        }
        overrides |= {"strategy.head_epochs": 1} if method == "fedrep" else {}
        if (method, task) in REFUSED:
            with pytest.raises(
                InputError,
                match=r"no classes|each token|matches nothing|shared body|nothing to train",
            ):
                made_up.run(task, method, overrides)
            continue
        made_up.run(task, method, overrides | {"rounds": 1})
        tiny.resume(method, rounds=2)
        made_up.run(task, f"{method}-whole", overrides)
        assert tiny.outcome(method) == tiny.outcome(f"{method}-whole"), method


@pytest.mark.slow
def test_every_task_gives_its_hash_on_ray():
    expected, variants = {}, {}
    for task in made_up.TASKS:
        config = made_up.config(task, {"strategy": "scaffold"}).model_dump(exclude_unset=True)
        config["data"]["root"] = str(Path("t.csv").rename(f"{task}.csv").resolve())
        expected[task] = flwr_baselines.run(config, task, progress=False)["weights_sha256"]
        variants[task] = config | {"runtime": {"engine": "ray", "workers": 1}}
    flwr_baselines.sweep({"variants": variants}, "ray", progress=False)
    for task, sha256 in expected.items():
        (summary,) = Path("ray").glob(f"{task},*/summary.json")
        assert json.loads(summary.read_text())["weights_sha256"] == sha256


@pytest.mark.parametrize("task", made_up.TASKS)
def test_sites_with_their_own_files_give_the_pooled_tables_hash(deploy, task):
    deployment, config = deploy(), made_up.config(task, {"strategy": "ditto"})
    Path(deployment.config).write_text(yaml.safe_dump(config.model_dump()))
    processes = [deployment.server("--set", "data=none")]
    with Path("t.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for k, site in enumerate(made_up.SITES):
        own = [row for row in rows if row["site"] == site]
        columns = [name for name in rows[0] if name != "site"][:: -1 if k else 1]
        made_up.write(f"sites/{site}.csv", own, columns, delimiter=",;\t"[k])
        processes.append(deployment.client(k, "--data", f"sites/{site}.csv"))
    expected = flwr_baselines.run(config, "pooled", progress=False)
    apart = {"data.root": "sites", "data.owner": None}
    folder = flwr_baselines.run(config, "folder", overrides=apart, progress=False)
    for process in processes:
        ends(process)
    found = json.loads(Path("out/summary.json").read_text())
    assert found["weights_sha256"] == folder["weights_sha256"] == expected["weights_sha256"]
    for name in (name for name in expected if name.startswith(("val_", "personal_"))):
        assert found[name] == pytest.approx(expected[name], rel=1e-5)


def test_a_server_may_keep_a_file_of_test_rows_and_refuses_sites_that_differ(deploy):
    columns = [*made_up.FEATURES[1:], "level"]
    test = {"data.test": made_up.write("test.csv", made_up.patients(20, seed=1), columns)}
    config = made_up.config("regression", test | {"data": {"root": "sites", "owner": None}})
    for k, site in enumerate(made_up.SITES):
        made_up.write(f"sites/{site}.csv", made_up.patients()[k::3], columns)
    made_up.write("odd.csv", made_up.patients(), columns[1:])
    expected = flwr_baselines.run(config, "pooled", progress=False)
    for last, status in (("odd.csv", 2), ("sites/south.csv", 0)):
        deployment = deploy()
        Path(deployment.config).write_text(yaml.safe_dump(config.model_dump()))
        server = deployment.server("--set", "data.root=test.csv", "--set", "data.test=1")
        for k, file in enumerate(["sites/east.csv", "sites/north.csv", last]):
            deployment.client(k, "--data", file)
        wanted = "the column age is at some sites and not" if status else expected["weights_sha256"]
        assert wanted in ends(server, status)
    assert json.loads(Path("out/summary.json").read_text())["test_r2"] == expected["test_r2"]
    assert flwr_baselines.evaluate("out")["last"]["test_r2"] == expected["test_r2"]


@pytest.mark.parametrize("task", made_up.TASKS)
def test_lanes_change_no_bit_or_say_why_they_stay_off(gpu, task, caplog):
    plain = made_up.run(task, "plain", {"runtime.device": gpu})
    lanes = made_up.run(task, "lanes", {"runtime": {"device": gpu, "lanes": 2}})
    assert tiny.timeless("lanes") == tiny.timeless("plain")
    assert lanes["weights_sha256"] == plain["weights_sha256"]
    stays_off = "lanes stays off: a graph needs" in caplog.text
    assert stays_off == (task == "text") == (not lanes["tuning"]["cuda_graphs"])


@pytest.mark.parametrize("model", ["lstm", "made_up:Bigram"])
def test_next_token_replays_whole_windows_and_shorter_ones(gpu, model, monkeypatch, caplog):
    overrides = {"model": model, "runtime.device": gpu, "client.batch_size": 2, "rounds": 2}
    overrides |= {"data.window": 12, "client.max_steps": 8, "evaluation.batch_size": 2}
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    made_up.run("next_token", "plain", overrides)
    marks = []
    note = lambda line: marks.append(len(replays))  # noqa: E731
    made_up.run("next_token", "lanes", overrides | {"runtime.lanes": 2}, on_round=note)
    assert tiny.timeless("lanes") == tiny.timeless("plain") and "stays off" not in caplog.text
    assert not [
        record
        for record in caplog.records
        if record.levelname == "WARNING" and "lane" in record.message
    ]
    assert tiny.outcome("lanes") == tiny.outcome("plain") and marks[1] - marks[0] > 2 * 8


@pytest.mark.parametrize("task", made_up.TASKS)
def test_stacks_and_bf16_come_close_or_say_why_they_stay_off(task, caplog):
    overrides = {"client.clip_norm": 0.5, "client.batch_size": 7, "partition.keep": 0.9}
    plain = made_up.run(task, "plain", overrides)
    stacked = made_up.run(task, "stacked", overrides | {"runtime.batch_clients": 2})
    rough = made_up.run(task, "rough", overrides | {"runtime.precision": "bf16"})
    assert stacked["test_loss"] == pytest.approx(plain["test_loss"], rel=1e-4)
    assert rough["test_loss"] == pytest.approx(plain["test_loss"], rel=0.05)
    is_text = task in ("text", "next_token")
    assert (
        ("neither sequences" in caplog.text) == is_text == (stacked["tuning"]["batch_clients"] == 1)
    )
    assert rough["tuning"]["precision"] == "bf16"


@pytest.mark.figures
def test_stopping_tuning_and_the_report_go_by_the_tasks_main_score(capsys):
    base = made_up.config("regression", {"rounds": 30, "evaluation": {"every": 1, "patience": 1}})
    sweep = {"base": base, "tune": {"client.lr": [1e-5, 0.05]}, "report": {"target": -0.5}}
    (record,) = flwr_baselines.sweep(sweep, "out", overrides={"evaluation.personalise": True})
    (folder,) = Path("out").glob("*lr=0.05*")
    *rising, last = [line["val_r2"] for line in tiny.lines(folder)]
    assert rising == sorted(rising) and last <= rising[-1] and record["client.lr"] == 0.05
    assert (
        record["test_r2_mean"] == tiny.lines(folder)[-1]["test_r2"] and record["rounds_to_target"]
    )
    assert record["personalised_r2_mean"] and record["worst_decile_accuracy_mean"] is None
    heading = Path("out/results.md").read_text().splitlines()[0]
    assert "test r2, last" in heading and "test rmse, last" in heading and "%" not in heading
    assert "test r2 0." in capsys.readouterr().out and Path("out/figures/curves.png").exists()
