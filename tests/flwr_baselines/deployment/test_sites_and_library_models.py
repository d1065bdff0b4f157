import json
import logging
from pathlib import Path

import numpy as np
import pytest
import timm
import tiny
import torch
import torchvision
from pictures import picture
from processes import ends
from safetensors.torch import save_file
from test_deployment import paint

import flwr_baselines
from flwr_baselines import InputError
from flwr_baselines.assembly.experiment import assemble

NATURAL = {
    "partition": {"kind": "natural", "quantity_beta": None, "keep": 1},
    "clients_per_round": 2,
}


def experiment(overrides):
    return assemble(flwr_baselines.load_config(tiny.CONFIG, overrides), torch.device("cpu"))


def sizes(partition):
    return [tuple(len(own) for own in vars(share).values()) for share in partition.clients]


def test_site_folders_give_one_hash_in_simulation_and_as_processes(deploy):
    bands = {"ant": 0, "bee": 8, "cat": 24}
    for split, count in (("train", 9), ("val", 2), ("test", 3)):
        paint(f"sites/north/{split}", bands, count)
    paint("sites/south/train", {"bee": 8, "cat": 24}, 10)
    overrides = {
        **NATURAL,
        "strategy": "fedbn",
        "data": {"name": "folder", "root": "sites"},
        "evaluation.metrics": "auroc",
    }
    deployment = deploy({**overrides, "data": "none", "partition.clients": 2})
    processes = [deployment.server()]
    processes += [
        deployment.client(k, "--data", f"sites/{s}") for k, s in enumerate(["north", "south"])
    ]
    assert sizes(experiment(overrides).partition) == [(27, 6, 9), (18, 2, 0)]
    expected = tiny.run("simulated", overrides)
    for process in processes:
        ends(process)
    assert tiny.outcome("out") == tiny.outcome("simulated")
    found = json.loads(Path("out/summary.json").read_text())
    assert all(found[key] == expected[key] for key in ("personal_test_loss", "personal_val_auroc"))


def test_an_npz_has_a_client_for_each_owner_and_may_supply_the_holdout():
    images = np.arange(12, dtype=np.uint8).reshape(-1, 1, 1).repeat(32, 1).repeat(32, 2)
    owners, labels = np.array(["b", "a", "b"] * 4), np.arange(12) % 2
    parts = {"train": slice(0, 9), "val": slice(9, 12)}
    arrays = {"x": images, "y": labels, "owner": owners}
    np.savez(
        "d.npz", **{f"{n}_{s}": a[rows] for n, a in arrays.items() for s, rows in parts.items()}
    )
    built = experiment({**NATURAL, "data": {"name": "npz", "root": "d.npz"}})
    pixels = built.dataset.arrays["x_train"][:, 0, 0, 0]
    held = [(sorted(pixels[s.train]), sorted(pixels[s.holdout])) for s in built.partition.clients]
    assert held == [([1, 4, 7], [10]), ([0, 2, 3, 5, 6, 8], [9, 11])]
    assert built.dataset.mean == [4 / 255]


def test_a_supplied_val_is_the_holdout_of_a_drawn_partition_too():
    paint("data/train", {"ant": 0, "bee": 8}, 20)
    paint("data/val", {"ant": 0, "bee": 8}, 4)
    shards = {
        "kind": "shards",
        "clients": 2,
        "shards_per_client": 1,
        "quantity_beta": None,
        "keep": 1,
    }
    built = experiment(
        {"data": {"name": "folder", "root": "data"}, "partition": shards, "clients_per_round": 2}
    )
    for share in built.partition.clients:
        assert share.train.max() < 40 <= share.holdout.min() and len(share.holdout) == 4
        assert len(set(built.dataset.labels[[*share.train, *share.holdout]])) == 1


@pytest.mark.parametrize("name", ["tiny_imagenet", "folder"])
def test_tiny_imagenet_is_read_in_its_official_layout(name):
    for level, wnid in enumerate(["n02", "n01"]):
        for index in range(6):
            picture(f"t/train/{wnid}/images/{wnid}_{index}.JPEG", (level,) * 3, size=(64, 64))
        Path(f"t/train/{wnid}/{wnid}_boxes.txt").write_text("0 0 1 1")
        picture(f"t/val/images/val_{level}.JPEG", 200, "L", (64, 64))
    picture("t/test/images/test_0.JPEG", (0, 0, 0))
    Path("t/wnids.txt").write_text("n02\nn01\n")
    Path("t/val/val_annotations.txt").write_text(
        "val_0.JPEG\tn02\t0\t0\t1\t1\nval_1.JPEG\tn01\t0\t0\t1\t1\n"
    )
    data = {"name": name, "root": "t", "size": 32}
    dataset = experiment({"data": data, "partition": {"quantity_beta": None}}).dataset
    assert dataset.classes == ["n01", "n02"] and dataset.arrays["y_test"].tolist() == [1, 0]
    assert dataset.arrays["x_train"].shape == (12, 32, 32, 3)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("timm:resnet10t.c3_in1k", lambda: timm.create_model("resnet10t")),
        ("torchvision:mobilenet_v3_small", torchvision.models.mobilenet_v3_small),
    ],
)
@pytest.mark.parametrize("classes", [10, 1000])
def test_a_stock_model_is_the_stock_network_with_a_head_that_fits(name, make, classes, caplog):
    caplog.set_level(logging.INFO, "flwr_baselines")
    stock, images = make().eval(), torch.randn(2, 3, 32, 32)
    head = [layer for layer in stock.modules() if isinstance(layer, torch.nn.Linear)][-1]
    head.weight.data, head.bias.data = head.weight[:classes].clone(), head.bias[:classes].clone()
    save_file(stock.state_dict(), "stock.safetensors")
    built = experiment({"model": {"name": name, "weights": "stock.safetensors"}})
    model = built.network.model.eval()
    torch.testing.assert_close(head(model.features(images)), stock(images), rtol=1e-3, atol=1e-4)
    assert torch.equal(model.head.weight, head.weight) == (classes == 10)
    assert ("a new one takes its place" in caplog.text) == (classes != 10)
    assert (built.dataset.channels, built.dataset.mean) == (3, [0.485, 0.456, 0.406])


def test_the_config_overrides_a_stock_models_input():
    model = {"name": "timm:resnet10t", "pretrained": False}
    dataset = experiment(
        {"model": model, "data": {"size": 40, "mean": 0.5, "std": [1, 2, 3]}}
    ).dataset
    assert (dataset.size, dataset.mean, dataset.std) == ((40, 40), [0.5] * 3, [1, 2, 3])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"name": "timm:resnet18.a1_in1kk"}, r"did you mean resnet18.a1_in1k\?"),
        ({"name": "torchvision:resnet188"}, r"did you mean resnet18\?"),
        ({"name": "timm:vit_tiny_patch16_224", "pretrained": False}, "data.size resizes them"),
        (
            {"name": "torchvision:resnet18", "weights": "other.safetensors"},
            "conv1.weight has shape",
        ),
    ],
)
def test_any_other_mismatch_is_refused(model, message):
    other = torchvision.models.resnet18().state_dict() | {"conv1.weight": torch.zeros(1)}
    save_file(other, "other.safetensors")
    with pytest.raises(InputError, match=message):
        experiment({"model": model})
