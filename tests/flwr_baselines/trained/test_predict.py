"""A run's model on new inputs: `load`, `predict` and `evaluate --data`."""

import csv
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import made_up
import numpy as np
import pandas as pd
import pytest
import shapes
import tiny
import torch
from PIL import Image
from processes import copy_stored, ends, forked
from safetensors.torch import load_file
from sklearn import metrics
from torch import nn

import flwr_baselines
from flwr_baselines import InputError


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def predicted(run, inputs, out="p.csv", **options):
    flwr_baselines.predict(run, inputs, out, **options)
    return rows_of(out)


def in_a_new_process(*arguments):
    with forked(*arguments) as process:
        return ends(process)


def trained_on_a_table(task, test_rows, overrides=None):
    """The run is moved, its data is deleted, and new.csv has the test file's columns reversed."""
    columns = made_up.TASKS[task][1] or list(test_rows[0])
    test = made_up.write("test.csv", test_rows, columns)
    summary = made_up.run(task, "out", {"data.test": test, "rounds": 6} | (overrides or {}))
    made_up.write("new.csv", test_rows, columns[::-1])
    for name in ("t.csv", "test.csv"):
        Path(name).unlink()
    shutil.rmtree("out/checkpoint")
    Path("out").rename("moved")
    return summary


def accuracy(rows, found, target):
    return metrics.accuracy_score([r[target] for r in rows], [r["prediction"] for r in found])


def test_classes_of_a_table_give_the_runs_scores():
    summary = trained_on_a_table("classification", rows := made_up.patients(40, seed=1))
    in_a_new_process("predict", "moved", "new.csv", "--out", "p.csv")
    found = rows_of("p.csv")
    assert list(found[0]) == ["row", "prediction", "probability_no", "probability_yes"]
    assert [row["row"] for row in found] == [str(number) for number in range(2, 42)]
    assert accuracy(rows, found, "ill") == summary["test_accuracy"]
    loss = metrics.log_loss([r["ill"] for r in rows], [float(r["probability_yes"]) for r in found])
    assert loss == pytest.approx(summary["test_loss"], abs=1e-6)


def test_labels_give_the_runs_scores():
    summary = trained_on_a_table("multilabel", rows := made_up.patients(40, seed=1))
    in_a_new_process("predict", "moved", "new.csv", "--out", "p.csv")
    said = [
        [n in row["prediction"].split("|") for n in ("old", "dosed")] for row in rows_of("p.csv")
    ]
    score = metrics.f1_score([[r["old"], r["dosed"]] for r in rows], said, average="micro")
    assert score == pytest.approx(summary["test_micro_f1"])


def test_numbers_come_in_the_targets_units_and_give_the_runs_scores():
    summary = trained_on_a_table("regression", rows := made_up.patients(40, seed=1))
    in_a_new_process("predict", "moved", "new.csv", "--out", "p.csv")
    pairs = [r["level"] for r in rows], [float(r["prediction"]) for r in rows_of("p.csv")]
    assert metrics.r2_score(*pairs) == pytest.approx(summary["test_r2"], abs=1e-5)
    assert metrics.mean_absolute_error(*pairs) == pytest.approx(summary["test_mae"], abs=1e-4)
    with pytest.raises(InputError, match="no probabilities"):
        flwr_baselines.load("moved").predict_proba("new.csv")


def test_texts_give_the_runs_scores_from_a_table_a_text_file_and_a_list():
    summary = trained_on_a_table("text", rows := made_up.messages(30, seed=1))
    in_a_new_process("predict", "moved", "new.csv", "--out", "p.csv")
    assert accuracy(rows, found := rows_of("p.csv"), "topic") == summary["test_accuracy"]
    texts, model = [row["text"] for row in rows], flwr_baselines.load("moved")
    Path("lines.txt").write_text("\r\n".join(texts), "utf-8-sig")
    for given in (texts, "lines.txt"):
        assert model.predict(given).tolist() == [row["prediction"] for row in found]
    assert len(model.predict(["", "fee"])) == 2


def test_next_tokens_give_the_runs_scores_where_each_owner_has_one_text():
    texts = [" ".join(r["text"] for r in made_up.messages(4, seed)) for seed in (1, 2, 3)]
    rows = [{"site": site, "text": text} for site, text in zip(made_up.SITES, texts, strict=True)]
    summary = trained_on_a_table("next_token", rows)
    in_a_new_process("predict", "moved", "new.csv", "--out", "p.csv")
    found = pd.read_csv("p.csv", keep_default_na=False)
    assert found.correct.sum() / found.tokens.sum() == summary["test_accuracy"]
    assert np.average(found.loss, weights=found.tokens) == pytest.approx(summary["test_loss"])
    weights = load_file("moved/model.safetensors")
    alphabet = sorted({"\n"}.union(*(row["text"] for row in made_up.messages())))
    state = weights["embedding.weight"][2 + alphabet.index("a")]
    best = int((weights["head.weight"] @ state + weights["head.bias"]).argmax())
    assert flwr_baselines.load("moved").predict(["extra"]).tolist() == [alphabet[best - 2]]


def test_masks_are_written_as_the_training_masks_were_and_give_the_runs_score():
    images, masks = shapes.pictures(12, seed=1, classes=2)
    save = lambda mask: Image.fromarray(255 * mask)  # noqa: E731
    test = shapes.as_files(images, masks, save, folder="new")
    data = {"name": "table", "target": "mask", "owner": "site", "test": test}
    data["root"] = shapes.as_files(*shapes.pictures(classes=2), save)
    summary = shapes.run("out", {"rounds": 6, "client.epochs": 3, "data.augment": False}, data)
    shutil.rmtree("shapes")
    in_a_new_process("predict", "out", test, "--out", "masks/p.csv")
    said = np.array([Image.open(f"masks/{row['prediction']}") for row in rows_of("masks/p.csv")])
    assert set(np.unique(said)) == {0, 255}
    assert metrics.f1_score(masks.ravel(), said.ravel() > 0) == pytest.approx(summary["test_dice"])
    scored = flwr_baselines.evaluate("out", data=test)["last"]
    assert scored["test_dice"] == pytest.approx(summary["test_dice"])
    Path("large").mkdir()
    Image.fromarray(images[0]).resize((40, 24)).save("large/wide.jpg")
    (row,) = predicted("out", "large")
    assert row["file"] == "wide.jpg" and Image.open(row["prediction"]).size == (40, 24)


def image_folders():
    rng = np.random.default_rng(0)
    for split, count in (("train", 20), ("test", 6)):
        for level, name in ((90, "dark"), (110, "=light")):
            (folder := Path("images", split, name)).mkdir(parents=True)
            for k in range(count):
                pixels = rng.normal(level + rng.normal(0, 12), 30, (16, 16, 3)).clip(0, 255)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{k}.png")
    data = {"name": "folder", "root": "images", "augment": False}
    return {"data": data, "partition": {"kind": "iid", "clients": 2}, "clients_per_round": 2}


def test_a_folder_of_images_gives_the_runs_scores_and_names_stay_text():
    config = image_folders() | {"model": "mlp", "rounds": 2, "runtime": "local"}
    summary = flwr_baselines.run(config, "out", progress=False)
    training = np.array([Image.open(path) for path in Path("images/train").rglob("*.png")]) / 255
    saved = json.loads(Path("out/model.json").read_text())["preprocessing"]
    assert saved["mean"] == pytest.approx(training.mean((0, 1, 2)))
    assert saved["std"] == pytest.approx(training.std((0, 1, 2)))
    shutil.rmtree("images/train")
    in_a_new_process("predict", "out", "images/test", "--out", "p.csv")
    found = rows_of("p.csv")
    assert {row["file"][:7] for row in found[:6]} == {"'=light"}
    right = [row["file"].split("/")[0] == row["prediction"] for row in found]
    assert np.mean(right) == summary["test_accuracy"]
    for data in ("images", "images/test"):
        scored = flwr_baselines.evaluate("out", data=data)["last"]
        assert scored["test_loss"] == pytest.approx(summary["test_loss"], abs=1e-6)
    files, model = sorted(Path("images/test").rglob("*.png")), flwr_baselines.load("out")
    pixels, wanted = np.array([Image.open(file) for file in files]), model.predict_proba(files)
    opened = [Image.open(file) for file in files]
    for given in (pixels, pixels / 255, torch.tensor(pixels).permute(0, 3, 1, 2), opened):
        np.testing.assert_allclose(model.predict_proba(given), wanted, atol=1e-6)
    Image.fromarray(np.full((16, 16), 3000, np.uint16)).save("deep.png")
    with pytest.raises(InputError, match=r"deep\.png has values on a scale from 0 to 4,095"):
        model.predict("deep.png")


@pytest.mark.parametrize("task", list(made_up.TASKS))
def test_evaluate_gives_the_runs_test_scores_on_its_test_file(task):
    summary = trained_on_a_table(task, made_up.TASKS[task][0](30, seed=1))
    scored = flwr_baselines.evaluate("moved", data="new.csv")["last"]
    wanted = {name: value for name, value in summary.items() if name.startswith("test_") and value}
    assert {name: scored[name] for name in wanted} == pytest.approx(wanted, abs=1e-5)


def test_every_form_of_a_table_and_any_size_of_piece_gives_the_same(monkeypatch):
    trained_on_a_table("classification", rows := made_up.patients(40, seed=1))
    wanted, frame = flwr_baselines.load("moved").predict_proba("new.csv"), pd.read_csv("new.csv")
    frame.to_parquet("new.parquet")
    frame.to_excel("new.xlsx", index=False)
    frame.to_json("new.jsonl", orient="records", lines=True)
    frame.to_csv("german.csv", sep=";", decimal=",", encoding="utf-16")
    frame.to_csv("new.tsv", sep="\t", index=False)
    monkeypatch.setattr("flwr_baselines.trained.inputs._MOST_ROWS_AT_ONCE", 7)
    model = flwr_baselines.load("moved")
    files = ["new.csv", "new.parquet", "new.xlsx", "new.jsonl", "german.csv", "new.tsv"]
    for given in (*files, frame, rows, {name: list(frame[name]) for name in frame}):
        np.testing.assert_allclose(model.predict_proba(given), wanted, atol=1e-6)
    assert [row["row"] for row in predicted("moved", "new.parquet")] == [*map(str, range(1, 41))]


def test_bad_input_is_refused_by_name_and_nothing_is_written(caplog):
    trained_on_a_table("classification", rows := made_up.patients(30, seed=1))
    made_up.write("lacking.csv", rows, ["age", "ward"])
    made_up.write("words.csv", [*rows, rows[0] | {"age": "old"}])
    made_up.write("strange.csv", [*rows, rows[0] | {"ward": "z", "ill": "perhaps"}])
    Path("header.csv").write_text("age,dose,ward\n")
    before = set(Path().iterdir())
    for file, message in {
        "lacking.csv": "has no column dose",
        "words.csv": "row 32, column age: 'old' is no number",
        "header.csv": "has no rows",
        "absent.csv": "there is no file or folder absent.csv",
        "moved": "does not take images",
    }.items():
        with pytest.raises(InputError, match=message):
            flwr_baselines.predict("moved", file, "p.csv")
    for options, message in (
        ({"out": "new.csv"}, "would be overwritten"),
        ({"which": "worst"}, "expected last, best"),
        ({"which": 2}, "checkpoint.keep_models"),
        ({"client": "nort"}, "no client nort; did you mean north"),
        ({"client": 3}, "clients 0 to 2"),
        ({"device": "tpu"}, "--device tpu"),
    ):
        with pytest.raises(InputError, match=message):
            flwr_baselines.predict("moved", "new.csv", **({"out": "p.csv"} | options))
    with pytest.raises(InputError, match="the target 'perhaps', which the model does not know"):
        flwr_baselines.evaluate("moved", data="strange.csv")
    with pytest.raises(InputError, match="has no column dose"):
        flwr_baselines.evaluate("moved", data="lacking.csv")
    assert set(Path().iterdir()) == before
    assert len(predicted("moved", "strange.csv")) == 31 and "does not know 'z'" in caplog.text


def test_a_row_without_values_keeps_its_place_and_empty_rows_at_the_end_go(caplog):
    trained_on_a_table("classification", made_up.patients(30, seed=1))
    Path("gaps.csv").write_text("age,dose,ward\n30,5,a\n,,\n80,1,b\n,,\n\n")
    assert [row["row"] for row in predicted("moved", "gaps.csv")] == ["2", "3", "4"]
    assert "Row 3 has no value that the model takes" in caplog.text


def test_loading_needs_no_ray():
    trained_on_a_table("classification", made_up.patients(30, seed=1))
    script = (
        "import sys; sys.modules['ray'] = None; import flwr_baselines\n"
        "print(len(flwr_baselines.load('moved').predict('new.csv')))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "30", done.stderr


def test_loading_leaves_the_callers_generators_alone():
    made_up.run("classification", "out")
    draws = []
    for load in (lambda folder: None, flwr_baselines.load):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        load("out")
        draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
    assert draws[0] == draws[1]


def test_the_best_model_and_a_kept_round_are_those_of_a_run_that_ends_there():
    keys = {"checkpoint.keep_models": True, "evaluation.every": 1, "client.lr": 0.5, "rounds": 12}
    best = made_up.run("classification", "out", keys)["best"]["round"]
    made_up.run("classification", "short", keys | {"rounds": best})
    wanted = load_file("short/model.safetensors")
    assert best < 12 and len(list(Path("out/models").iterdir())) == 12
    for which in ("best", best):
        found = flwr_baselines.load("out", which).model.state_dict()
        assert all(torch.equal(found[name], wanted[name]) for name in wanted)


OWN = ["fedper", "ditto", "apfl", "pfedme", "fedrod", "ifca", "local_only", "fedavg"]


@pytest.mark.parametrize("method", [*OWN, "per_fedavg", "fedproto"])
def test_a_clients_own_model_gives_its_line_of_clients_jsonl(method):
    rows = made_up.patients(45, seed=1)
    test = made_up.write("test.csv", rows, made_up.TASKS["classification"][1])
    made_up.run("classification", "out", {"strategy": method, "data.test": test, "rounds": 2})
    if method in OWN:
        Path("t.csv").unlink()
    for line in tiny.lines("out", "clients.jsonl"):
        own = made_up.write("own.csv", [row for row in rows if row["site"] == line["name"]])
        scored = flwr_baselines.evaluate("out", data=own, client=line["name"])["last"]
        wanted = {name: line[name] for name in ("test_examples", "test_accuracy", "test_loss")}
        assert scored == pytest.approx({"round": 2, **wanted}, abs=1e-5)
    if method not in OWN:
        Path("t.csv").unlink()
        with pytest.raises(InputError, match=r"from its training examples.*data\.root"):
            flwr_baselines.load("out", client=0)
    if method == "fedper":
        with pytest.raises(InputError, match="no global model; choose a client"):
            flwr_baselines.load("out")


class Lazy(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.layer = nn.LazyLinear(classes, dtype=torch.float64)

    def forward(self, images):
        return {"features": images, "logits": self.layer(images.flatten(1))}


def test_a_strangers_model_and_tensors_load_too():
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(60, 2, 5, 6, generator=generator), torch.arange(60) % 3
    parts = [
        torch.utils.data.TensorDataset(x[rows], y[rows]) for rows in (slice(45), slice(45, 60))
    ]
    model = type("Mine", (Lazy,), {})
    config = {"data": {"train": parts[0], "test": parts[1], "augment": False}, "model": model}
    config |= {"partition": {"kind": "iid", "clients": 2}, "clients_per_round": 2, "rounds": 1}
    summary = flwr_baselines.run(config | {"runtime": "local"}, "out", progress=False)
    found = flwr_baselines.load("out", overrides={"model": model}).predict_proba(x[45:])
    assert metrics.log_loss(y[45:], found) == pytest.approx(summary["test_loss"], abs=1e-6)
    with pytest.raises(InputError, match=r"of the shape \('N', 2, 5, 6\)"):
        flwr_baselines.load("out").predict(x[:, :1])


def test_an_npz_of_rows_takes_a_matrix():
    x = np.random.default_rng(0).normal(5, 3, (80, 12))
    np.savez("d.npz", x_train=x[:60], y_train=x[:60, 0] > 5, x_test=x[60:], y_test=x[60:, 0] > 5)
    config = {"data": {"name": "npz", "root": "d.npz"}, "model": "linear", "runtime": "local"}
    config |= {"partition": {"kind": "iid", "clients": 2}, "clients_per_round": 2, "rounds": 2}
    summary, model = flwr_baselines.run(config, "out", progress=False), flwr_baselines.load("out")
    for given in (x[60:], "d.npz"):
        loss = metrics.log_loss(x[60:, 0] > 5, model.predict_proba(given))
        assert loss == pytest.approx(summary["test_loss"], abs=1e-6)
    scored = flwr_baselines.evaluate("out", data="d.npz")["last"]
    assert scored["test_loss"] == pytest.approx(summary["test_loss"], abs=1e-6)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_run_of_an_earlier_release_loads(name):
    copy_stored(name)
    before = sorted(Path("old").rglob("*"))
    loaded = flwr_baselines.load("old", client=0)
    assert sorted(Path("old").rglob("*")) == before
    assert loaded.predict_proba(np.zeros((2, 32, 32), np.uint8)).shape == (2, len(loaded.classes))


def test_a_run_without_model_json_needs_its_data_and_then_predicts_the_same():
    made_up.run("classification", "out")
    wanted = flwr_baselines.load("out").predict_proba("t.csv")
    Path("out/model.json").unlink()
    Path("t.csv").rename("elsewhere.csv")
    with pytest.raises(InputError, match=r"did not save its preprocessing.*data\.root"):
        flwr_baselines.load("out")
    older = flwr_baselines.load("out", overrides={"data.root": "elsewhere.csv"})
    np.testing.assert_array_equal(older.predict_proba("elsewhere.csv"), wanted)


def test_weights_from_a_run_bring_its_encoding_to_another_hospital(caplog):
    made_up.run("classification", "first", {"rounds": 10})
    older = [row for row in made_up.patients(300, 1) if row["age"] > 60 and row["ward"] != "a"]
    columns = made_up.TASKS["classification"][1]
    keys = {"data.root": made_up.write("other.csv", older, columns), "client.lr": 1e-12}
    keys |= {"data.test": made_up.write("test.csv", older[:30], columns), "rounds": 1}
    wanted = flwr_baselines.evaluate("first", data="test.csv")["last"]["test_loss"]
    shutil.copy("first/model.safetensors", "alone.safetensors")
    summary = made_up.run("classification", "out", keys | {"model.weights": "alone.safetensors"})
    assert summary["test_loss"] == pytest.approx(wanted, abs=1e-6)
    Path("alone.safetensors").unlink()
    assert tiny.resume("out", rounds=2)["test_loss"] == pytest.approx(wanted, abs=1e-6)
    keys |= {"model.weights": "first/model.safetensors", "data.ignore": "dose"}
    with pytest.raises(InputError, match=r"model\.weights: its model takes the column dose"):
        made_up.run("classification", "lacking", keys)


def test_weights_from_a_run_on_images_bring_its_normalisation():
    config = image_folders() | {"model": "mlp", "rounds": 1, "runtime": "local"}
    first = flwr_baselines.run(config, "first", progress=False)
    for path in Path("images/train").rglob("*.png"):
        Image.open(path).point(lambda level: level // 2).save(path)
    keys = {"model.weights": "first/model.safetensors", "client.lr": 1e-12}
    second = flwr_baselines.run(config, "out", overrides=keys, progress=False)
    assert second["test_loss"] == pytest.approx(first["test_loss"], abs=1e-6)
