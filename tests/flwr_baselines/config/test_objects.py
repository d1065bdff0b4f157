"""Python objects in place of names."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import flwr
import numpy as np
import pytest
import tiny
import torch
import zoo
from PIL import Image
from processes import command
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import flwr_baselines
from flwr_baselines import Client, FedAdam, FedAvg, InputError, Method, TrimmedMean
from flwr_baselines.assembly.experiment import assemble

BASE = {"rounds": 2, "clients_per_round": 2, "runtime": {"engine": "local", "device": "cpu"}}


def vectors(count, seed=0):
    labels = torch.arange(count) % 3
    inputs = torch.randn(count, 5, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs + 3 * nn.functional.one_hot(labels, 5), labels)


def run(out, **config):
    sites = {"data": [vectors(30), vectors(12, 1)], "model": lambda: nn.Linear(5, 3)}
    return flwr_baselines.run(BASE | sites | config, out, resume=True, progress=False)


def test_a_class_a_factory_and_an_instance_are_the_model_that_the_name_is():
    expected = tiny.weights_hash("name")
    instance = tiny.start_model()
    before = {name: tensor.clone() for name, tensor in instance.state_dict().items()}
    forms = [tiny.Net, lambda: tiny.Net(10, 1), partial(tiny.Net, dropout=0.2), instance]
    assert {tiny.weights_hash(str(n), {"model": f}) for n, f in enumerate(forms)} == {expected}
    torch.testing.assert_close(instance.state_dict(), before, rtol=0, atol=0)
    assert flwr_baselines.load_config("0/config.yaml").model.name == "tiny:Net"


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (lambda: FedAdam, "fedadam"),
        (lambda: FedAdam(tiny.Net(10, 1), clients=6, lr=0.01), {"name": "fedadam", "lr": 0.01}),
        (lambda: Method(FedAvg, defaults={"model.local": ["head"]}), "fedper"),
        (
            lambda: {"weighting": TrimmedMean(0.3)},
            {"weighting": {"name": "trimmed_mean", "trim": 0.3}},
        ),
        (lambda: flwr.server.strategy.FedMedian(), "flwr.server.strategy:FedMedian"),
        (lambda: flwr.serverapp.strategy.FedAvg(), "flwr.serverapp.strategy:FedAvg"),
    ],
)
def test_a_strategy_in_any_form_is_the_named_one_and_can_be_used_again(given, named):
    strategy = given()
    tiny.run("cut", {"strategy": strategy, "rounds": 2})
    resumed = tiny.run("cut", {"strategy": given()}, resume=True)["weights_sha256"]
    assert resumed == tiny.weights_hash("again", {"strategy": strategy})
    assert resumed == tiny.weights_hash("named", {"strategy": named})


def test_flowers_instance_keeps_its_cohort_its_functions_and_its_start():
    start = [np.zeros((3, 5), "f4"), np.ones(3, "f4")]

    class Telling(Client):
        def before_training(self, ctx):
            ctx.log("told", ctx.config["twice"] + ctx.received["bias"].sum())

    strategy = flwr.server.strategy.FedAvg(
        fraction_fit=0.5,
        min_fit_clients=1,
        on_fit_config_fn=lambda number: {"twice": 2 * number},
        initial_parameters=flwr.common.ndarrays_to_parameters(start),
    )
    run("out", strategy=strategy, client=Telling, rounds=1)
    assert [(len(line["clients"]), line["told"]) for line in tiny.lines("out")] == [(1, 5)]


def test_what_a_function_defines_works_on_ray():
    scale = torch.tensor(2.0)

    class Scaled(Client):
        def loss(self, ctx, batch):
            return super().loss(ctx, batch) * scale

    def model(activation):
        return nn.Sequential(nn.Linear(5, 4), activation(), nn.Linear(4, 3))

    own = {"strategy": Method(FedAdam, Scaled), "model": {"name": model, "activation": nn.Tanh}}
    on_ray = run("ray", **own, runtime={"workers": 1, "device": "cpu"})
    assert on_ray["weights_sha256"] == run("local", **own)["weights_sha256"]
    clients = json.loads(Path("ray/partition.json").read_text())["clients"]
    assert [sorted(c["train"] + c["holdout"]) for c in clients] == [[*range(30)], [*range(30, 42)]]


def inputs_of(data):
    config = flwr_baselines.load_config(BASE | {"data": data, "partition.clients": 2})
    model = lambda classes: nn.Sequential(nn.Flatten(), nn.LazyLinear(classes))  # noqa: E731
    experiment = assemble(flwr_baselines.load_config(config, {"model": model}), torch.device("cpu"))
    return next(experiment.data.pool.in_order(100)), experiment


@pytest.mark.parametrize("shape", [(5,), (2, 5), (3, 4, 4), (7, 6, 5), (1, 2, 3, 4)])
def test_a_datasets_tensors_reach_the_model_as_they_are(shape):
    inputs, labels = torch.randn(6, *shape) * 1e-4, torch.tensor([0, 1, 5] * 2)
    batch, experiment = inputs_of(TensorDataset(inputs, labels))
    assert batch.inputs.equal(inputs) and batch.labels.equal(labels)
    assert experiment.data.pool.augment is None and len(experiment.dataset.classes) == 6


def test_pil_images_in_dictionaries_are_pixels():
    rows = [{"label": "ab"[k % 2], "img": Image.new("RGB", (8, 8), (k, k, k))} for k in range(6)]
    batch, experiment = inputs_of(rows)
    assert batch.inputs.shape == (6, 3, 8, 8) and experiment.dataset.classes == ["a", "b"]
    assert batch.inputs.std(correction=0) == pytest.approx(1)


def test_random_transforms_are_pointed_out_and_repeat(caplog):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return torch.rand(5), index % 2

    first, second = (inputs_of(Noisy(torch.zeros(6)))[0].inputs for _ in range(2))
    assert first.equal(second) and "is read only once" in caplog.text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"data": DataLoader(vectors(9))}, "is a DataLoader; give its `dataset`"),
        ({"data": [vectors(9), TensorDataset(torch.zeros(0))]}, "a train dataset is empty"),
        ({"data": TensorDataset(torch.zeros(9, 5))}, "must be a pair"),
        ({"data": [vectors(9), zoo.examples()]}, r"shapes \[3, 32, 32\] and \[5\]"),
        ({"data": TensorDataset(torch.zeros(9, 5), torch.rand(9))}, r"task needs \(2, 1\)"),
        ({"data": {"train": vectors(9), "tset": vectors(9)}}, r"did you mean test\?"),
        (
            {"model": {"name": nn.Linear(5, 3), "bias": 1}},
            "model.bias: cannot change a Linear object",
        ),
        ({"strategy": FedAvg(nn.Linear(5, 3), clients=9)}, "was made with clients=9, not 2"),
    ],
)
def test_an_object_that_cannot_work_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        run("out", **config)


SCRIPT = """
import sys, torch, flwr_baselines
torch.manual_seed(0)
class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * SCALE
SCALE, data = float(sys.argv[2]), [(torch.randn(5), k % 3) for k in range(40)]
config = {"model": Net(5, 3), "data": data, "partition.clients": 2, "clients_per_round": 2}
flwr_baselines.run(config | {"rounds": int(sys.argv[1]), "runtime": "local"}, "out", resume=True)
"""


@pytest.mark.slow
def test_a_script_resumes_its_run_and_the_command_line_says_what_it_lacks():
    def script(*arguments):
        program = [sys.executable, "-c", SCRIPT, *arguments]
        return subprocess.run(program, capture_output=True, text=True)

    assert script("1", "1").returncode == 0
    refused = command("resume", "out", "--set", "rounds=2")
    assert refused.returncode == 2 and refused.stderr.count("\n") == 1
    assert "data.name (list), model.name (Net). Call flwr_baselines.run again" in refused.stderr
    assert "model.name: the code or the content of 'Net' is not" in script("2", "3").stderr
    assert "Resuming out after round 1" in script("2", "1").stdout


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_sweep_takes_a_dictionary_and_tells_its_objects_apart(jobs):
    def perceptron(widths):
        return lambda: nn.Sequential(nn.Linear(5, widths[0]), nn.Linear(widths[0], 3))

    def sweep(*widths):
        base = BASE | {"data": {"train": [vectors(30), vectors(12)], "test": vectors(9)}}
        study = {"base": base, "grid": {"model": [perceptron([width]) for width in widths]}}
        return flwr_baselines.sweep(study, "out", jobs=jobs, progress=False)

    assert [row["status"] for row in sweep(2, 4)] == ["finished"] * 2
    if jobs == 1:
        sweep(4, 6)
    found = [len(load_file(path)["0.bias"]) for path in Path("out").glob("*/model.safetensors")]
    assert sorted(found) == [2, 4, 6][: 4 - jobs]
