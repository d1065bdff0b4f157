"""Users can write what we wrote: `outside_parts.py` uses public names only."""

import ast
import inspect

import numpy as np
import outside_parts
import pytest
import shapes
import tiny
import torch
from safetensors.torch import load_file

import flwr_baselines
from flwr_baselines.assembly.experiment import assemble

OWN = {
    "strategy.sampler": "outside_parts:LossAndSpeed",
    "system.speed": "lognormal",
    "data.augment": "crop_flip",
    "task": "outside_parts:Depth",
    "model": {"name": "outside_parts:PerPixel", "maps": 1},
    "partition": {"kind": "dirichlet", "clients": 4, "alpha": 0.1},
    "client": {"optimizer": "adam", "lr": 0.02, "epochs": 10},
    "rounds": 8,
}


def arrays(as_target):
    (x_train, y_train), (x_test, y_test) = shapes.pictures(), shapes.pictures(10, seed=1)
    y_train, y_test = as_target(y_train), as_target(y_test)
    np.savez("d.npz", x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return {"name": "npz", "root": "d.npz"}


def test_they_use_public_names_only():
    nodes = list(ast.walk(ast.parse(inspect.getsource(outside_parts))))
    imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and n.module != "torch"]
    assert {n.module for n in imports} == {"flwr_baselines"}
    assert {alias.name for n in imports for alias in n.names} <= set(flwr_baselines.__all__)
    names = [n.attr for n in nodes if isinstance(n, ast.Attribute)]
    names += [n.name for n in nodes if isinstance(n, ast.FunctionDef)]
    assert {name for name in names if name.startswith("_")} == {"__init__"}


def test_an_own_sampler_and_an_own_task_with_maps_train_and_resume():
    data = arrays(lambda masks: masks / 2)
    summary = shapes.run("whole", OWN, data)
    shapes.run("out", OWN | {"rounds": 3}, data)
    tiny.resume("out", rounds=8, runtime={"engine": "ray", "workers": 1})
    assert tiny.outcome("out") == tiny.outcome("whole")

    made = assemble(shapes.config(OWN, data), torch.device("cpu"))
    made.network.model.load_state_dict(load_file("whole/model.safetensors"))
    (batch,) = made.data.test.in_order(100)
    error = (made.network.model(batch.inputs)["out"][:, 0] - batch.labels).abs().mean().item()
    assert summary["test_error"] == pytest.approx(error, rel=1e-5)
    assert error < batch.labels.abs().mean() / 2
    assert all(len(line["train"]) == 2 for line in tiny.lines("whole", "clients.jsonl"))


def test_the_own_sampler_draws_by_the_losses_and_the_times_that_it_is_given():
    data = arrays(lambda masks: masks / 2)
    shapes.run("out", OWN | {"rounds": 2}, data)
    estimates = [line["estimate"] for line in tiny.lines("out", "clients.jsonl")]
    tiny.resume("out", rounds=3)
    cohorts = [line["clients"] for line in tiny.lines("out")]
    assert cohorts == [[0, 1], [2, 3], sorted(np.argsort(estimates)[2:])]
    assert len(set(estimates)) == 4 and np.isfinite(estimates).all()


@pytest.mark.parametrize("source", ["npz", "table"])
def test_an_own_task_gets_whole_number_masks_as_indices(source):
    keys = {"task": "outside_parts:PixelAccuracy", "rounds": 12}
    keys |= {"model": {"name": "outside_parts:PerPixel", "maps": 3}}
    data = arrays(lambda masks: masks) if source == "npz" else None
    assert shapes.run("out", keys, data)["test_right"] > 0.97
