import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch.nn import functional

import flwr_baselines
from flwr_baselines import InputError
from flwr_baselines.datasets.images.digits import digits
from flwr_baselines.storage.folder import RunFolder


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.figures
def test_the_files_agree_with_an_independent_evaluation():
    summary = tiny.run("out", {"rounds": 5, "evaluation.batch_size": 7})
    metrics, dataset = tiny.lines("out"), digits()
    shares = json.loads(Path("out/partition.json").read_text())["clients"]
    model = tiny.Net(10, 1).eval()

    def logits(images):
        return model(
            (torch.tensor(images).permute(0, 3, 1, 2) / 255 - dataset.mean[0]) / dataset.std[0]
        )

    held = [index for share in shares for index in share["holdout"]]
    splits = {
        "val": (dataset.arrays["x_train"][held], torch.tensor(dataset.labels[held])),
        "test": (dataset.arrays["x_test"], torch.tensor(dataset.arrays["y_test"])),
    }
    evaluated = [line for line in metrics if "val_accuracy" in line]
    assert [line["round"] for line in evaluated] == [2, 4, 5]
    best = max(evaluated, key=lambda line: line["val_accuracy"])
    again = flwr_baselines.evaluate("out")
    for file, name, line, told in (
        ("best", "best", best, summary["best"]),
        ("model", "last", metrics[-1], summary),
    ):
        model.load_state_dict(load_file(f"out/{file}.safetensors"))
        assert again[name].items() <= line.items()
        for split, (images, labels) in splits.items():
            accuracy = (logits(images).argmax(1) == labels).double().mean().item()
            assert line[f"{split}_accuracy"] == told[f"{split}_accuracy"] == pytest.approx(accuracy)
            loss = functional.cross_entropy(logits(images), labels).item()
            assert line[f"{split}_loss"] == pytest.approx(loss, rel=1e-5)

    raw = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    assert summary["weights_sha256"] == hashlib.sha256(raw).hexdigest()
    assert {(line["bytes_up"], line["bytes_down"]) for line in metrics} == {(4 * len(raw),) * 2}
    partition_bytes = Path("out/partition.json").read_bytes()
    assert summary["partition_sha256"] == hashlib.sha256(partition_bytes).hexdigest()
    for row, share in zip(tiny.lines("out", "clients.jsonl"), shares, strict=True):
        labels = dataset.labels[share["holdout"]]
        right = logits(dataset.arrays["x_train"][share["holdout"]]).argmax(1).numpy() == labels
        assert row["examples"] == np.bincount(labels, minlength=10).tolist()
        assert row["correct"] == np.bincount(labels[right], minlength=10).tolist()
    for figure in ("curves", "partition"):
        assert Path(f"out/{figure}.png").read_bytes().startswith(b"\x89PNG")


def test_without_a_holdout_there_is_no_best():
    summary = tiny.run("out", {"partition.holdout": 0})
    assert summary["best"] is None and "val_accuracy" not in tiny.lines("out")[-1]
    assert not Path("out/best.safetensors").exists()


def test_a_saved_partition_serves_another_run():
    first = tiny.run("first")
    second = tiny.run(
        "second", {"seed": 5, "partition": "first/partition.json", "partition.clients": 99}
    )
    assert second["partition_sha256"] == first["partition_sha256"]
    Path("first/partition.json").unlink()
    assert tiny.resume("second", rounds=5)["rounds"] == 5


def test_a_run_is_never_overwritten():
    tiny.run("out")
    before = contents("out")
    with pytest.raises(InputError, match="already holds a run; continue it with `resume out`"):
        tiny.run("out")
    with pytest.raises(InputError, match=r"holds another run: its client\.lr is 0\.05, not 0\.1"):
        tiny.run("out", {"client.lr": 0.1}, resume=True)
    with pytest.raises(InputError, match="3 is fewer than the 4 already run"):
        tiny.resume("out", rounds=3)
    assert tiny.run("out", resume=True)["rounds"] == 4
    assert contents("out") == before


@pytest.mark.parametrize("name", ["config.yaml", "model.safetensors"])
def test_a_users_own_file_is_never_overwritten(name):
    Path(name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} exists and would be overwritten"):
        tiny.run(".", resume=True)
    assert Path(name).read_text() == "mine"


def test_a_second_resume_of_one_folder_is_refused():
    tiny.run("out")
    with RunFolder("out").locked(), pytest.raises(InputError, match="in use"):
        tiny.resume("out", rounds=9)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"runtime.engine": "ray", "runtime.workers": 9999}, "runtime.workers: 9999 is more than"),
        ({"runtime.device": "cuda:63"}, "runtime.device: cuda:63 does not exist"),
        ({"partition.clients": 10**9}, "partition.clients: must be .* at most 10,000,000"),
        ({"partition.clients": 10**7}, "10,000,000 clients of at least 10 examples need"),
        ({"partition.cap_sizes": True}, "cap_sizes: is for dirichlet_per_class"),
        ({"partition.min_samples": 500}, "6 clients of at least 500 examples need 3,000"),
        ({"data.classes": 100}, "data.classes: is 100, but digits has 10"),
        ({"strategy.sampler": "ucb"}, "strategy: a bandit .* no reward"),
        ({"strategy": "fedca", "partition.server_per_class": 0}, "partition.server_per_class"),
        ({"strategy": "scaffold", "client.optimizer": "adam"}, "not so under adam"),
        ({"strategy": "fedetf", "model.head": "linear"}, "FedETF needs the etf head"),
        ({"strategy": "fedetf", "model.etf_dim": 9}, "10 classes cannot be built in 9"),
        ({"strategy": "fedetf", "partition.holdout": 0}, "scored on the hold-out"),
        ({"partition.noisy_clients": 0.1}, "less than one client"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(overrides, message):
    with pytest.raises(InputError, match=message):
        tiny.run("out", overrides)
    assert not Path("out").exists()


def test_a_run_can_be_extended_unless_its_schedule_depends_on_the_rounds():
    tiny.run("out", {"strategy": "fedadam"})
    expected = tiny.weights_hash("long", {"strategy": "fedadam", "rounds": 7})
    assert tiny.resume("out", rounds=7)["weights_sha256"] == expected
    tiny.run("cosine", {"client.lr_schedule": "cosine"})
    with pytest.raises(InputError, match="cosine schedule"):
        tiny.resume("cosine", rounds=7)
