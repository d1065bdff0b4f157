"""Exported models, run by programs that know nothing of this package."""

import json
import subprocess
import sys
from pathlib import Path

import made_up
import numpy as np
import pytest
import shapes
import timm
import torch
import torchvision
from safetensors.torch import load_file
from torch import nn

import flwr_baselines
from flwr_baselines import InputError, RunError

STRANGER = """
import json, sys
import numpy as np, onnxruntime
for name in sys.argv[1:]:
    session = onnxruntime.InferenceSession(f"{name}.onnx")
    facts = json.loads(session.get_modelmeta().custom_metadata_map["flwr_baselines.json"])
    if "numbers" in facts:
        rows, known = json.load(open("rows.json")), facts["categories"]
        numbers = [[row[n] or float("nan") for n in facts["numbers"]] for row in rows]
        indices = [[k.index(row[n]) if row[n] else -1 for n, k in known.items()] for row in rows]
        inputs = np.hstack([numbers, indices]).astype(np.float32)
    else:
        inputs = np.load("images.npy")
    (probabilities,) = session.run(None, {"inputs": inputs})
    print(json.dumps([facts["classes"][k] for k in probabilities.argmax(1)]))
assert not {"torch", "flwr_baselines", "clients"} & sys.modules.keys()
"""


def on_images(out, model):
    rng = np.random.default_rng(0)
    y = np.arange(120) % 3
    x = (rng.integers(100, size=(120, 32, 32, 3)) + 150 * np.eye(3)[y][:, None, None]).astype("u1")
    np.savez("d.npz", x_train=x[:96], y_train=y[:96], x_test=x[96:], y_test=y[96:])
    np.save("images.npy", x[96:])
    config = {"data": {"name": "npz", "root": "d.npz"}, "model": model, "runtime": "local"}
    config |= {"partition": {"kind": "iid", "clients": 2}, "clients_per_round": 2, "rounds": 2}
    flwr_baselines.run(
        config
        | {
            "client.batch_size": 8,
            "client.lr": 0.1 if model == "lenet" else 0.003,
            "client.epochs": 3 if model == "lenet" else 1,
        },
        out,
        progress=False,
    )
    return x[96:]


def test_onnxruntime_gives_the_runs_classes():
    wanted = []
    for name, model in {"lenet": "lenet", "resnet18": {"name": "resnet18", "width": 1}}.items():
        images = on_images(name, model)
        wanted.append(flwr_baselines.load(name).predict(images).tolist())
    made_up.run("classification", "table", {"rounds": 6})
    Path("rows.json").write_text(json.dumps(rows := made_up.patients(40, seed=1)))
    wanted.append(flwr_baselines.load("table").predict(rows).tolist())
    for name in (names := ["lenet", "resnet18", "table"]):
        card = flwr_baselines.export(name, f"{name}.onnx")
    done = subprocess.run([sys.executable, "-c", STRANGER, *names], capture_output=True, text=True)
    assert list(map(json.loads, done.stdout.splitlines())) == wanted, done.stderr
    assert done.returncode == 0 and all(len(set(each)) > 1 for each in wanted)
    assert "| 2 | ward | 0: a, 1: b, 2: c |" in card.read_text() and "no, yes" in card.read_text()
    assert str(Path(flwr_baselines.__file__).parent).encode() not in Path("table.onnx").read_bytes()


def test_torch_takes_any_number_of_images_as_bytes():
    images = on_images("out", "lenet")
    flwr_baselines.export("out", "m.pt2", format="torch")
    exported, model = torch.export.load("m.pt2").module(), flwr_baselines.load("out")
    for count in (1, 24):
        found = exported(torch.from_numpy(images[:count])).detach()
        np.testing.assert_allclose(found, model.predict_proba(images[:count]), atol=1e-5)


def test_numbers_come_out_in_the_targets_units():
    made_up.run("regression", "out")
    flwr_baselines.export("out", "m.pt2", format="torch")
    found = torch.export.load("m.pt2").module()(torch.tensor([[50, np.nan, 1], [20, 7, -1.0]]))
    rows = {"age": [50, 20], "dose": [None, 7], "ward": ["b", None]}
    np.testing.assert_allclose(found.detach()[:, 0], flwr_baselines.load("out").predict(rows), 1e-5)


@pytest.mark.parametrize("task", ["text", "next_token", "masks", "own"])
def test_other_tasks_and_an_own_model_pass_the_exports_check(task):
    if task == "masks":
        shapes.run("out", {"rounds": 1})
    elif task == "own":
        made_up.run("classification", "out", {"strategy": "fedrod"})
    else:
        made_up.run(task, "out", {"rounds": 1})
    client = "east" if task == "own" else None
    card = flwr_baselines.export("out", "m.pt2", format="torch", client=client).read_text()
    assert float(card.split("were within ")[1].split()[0]) < 1e-4


@pytest.mark.parametrize(
    ("library", "name", "build"),
    [
        ("timm", "test_resnet", timm.create_model),
        ("torchvision", "squeezenet1_1", torchvision.models.get_model),
    ],
)
def test_a_librarys_model_is_saved_under_its_own_names(library, name, build):
    images = on_images("out", {"name": f"{library}:{name}", "pretrained": False})
    flwr_baselines.export("out", "m.safetensors", format=library)
    (network := build(name, num_classes=3).eval()).load_state_dict(load_file("m.safetensors"))
    saved = json.loads(Path("out/model.json").read_text())["preprocessing"]
    inputs = torch.tensor((images / 255 - saved["mean"]) / saved["std"]).float().permute(0, 3, 1, 2)
    wanted = flwr_baselines.load("out").predict_proba(images)
    np.testing.assert_allclose(network(inputs).softmax(1).detach(), wanted, atol=1e-5)
    other = "timm" if library == "torchvision" else "torchvision"
    with pytest.raises(InputError, match=f"--format {other} is for {other}:NAME"):
        flwr_baselines.export("out", "other.safetensors", format=other)


class Moody(nn.Linear):
    """An exporter records one branch, and the run has taken the other."""

    def __init__(self, in_features, classes):
        super().__init__(in_features, classes)

    def forward(self, inputs):
        return super().forward(inputs) * (-1 if torch.compiler.is_exporting() else 1)


def test_an_export_that_differs_from_the_run_is_not_written():
    made_up.run("classification", "out", {"model": {"name": Moody}})
    before = set(Path().iterdir())
    with pytest.raises(RunError, match="outputs are off by"):
        flwr_baselines.export("out", "m.pt2", format="torch")
    assert set(Path().iterdir()) == before
