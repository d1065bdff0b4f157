"""What a model of a user's is told, beyond the zoo of those that simply train."""

import numpy as np
import pytest
import tiny
import torch
import zoo
from processes import ends
from safetensors.torch import load_file, save_model
from torch import nn

import flwr_baselines
from flwr_baselines import InputError, RunError
from flwr_baselines.assembly.experiment import assemble

ZOO = {"data": zoo.examples(), "partition": {"kind": "iid", "quantity_beta": None, "keep": 1}}


def built(model, **overrides):
    config = flwr_baselines.load_config(tiny.CONFIG, {**ZOO, "model": model, **overrides})
    return assemble(config, torch.device("cpu"))


def with_forward(forward):
    return type("Mine", (zoo.Small,), {"forward": forward})


def broken(self, x):
    return self.out(self.maps(x).flatten(1))


def broken_in_training(self, x):
    return zoo.Small.forward(self, x) * {False: 1}[self.training]


def growing(self, x):
    self.register_buffer("seen", x.new_zeros(3))
    return zoo.Small.forward(self, x)


class Unsendable(zoo.Small):
    def state_dict(self, **options):
        return {n: t for n, t in super().state_dict(**options).items() if n != "conv.bias"}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (with_forward(broken), r"RuntimeError: mat1 .* \(test_own_models.py:\d+\)$"),
        (with_forward(broken_in_training), r"KeyError: True \(test_own_models.py:\d+\)$"),
        (with_forward(lambda self, x, labels: x), "missing 1 required .* 'labels'"),
        (with_forward(lambda self, x: {"maps": x}), "returns a dict with no score for each class"),
        (with_forward(lambda self, x: self.maps(x)), r"gives \(2, 8, 4, 4\) for 2 images"),
        (with_forward(lambda self, x: zoo.Small.forward(self, x).detach()), "not require grad"),
        (with_forward(growing), "makes or resizes seen"),
        (Unsendable, "conv.bias trains, but is sparse or not in its state_dict"),
    ],
)
def test_what_cannot_train_is_refused_with_its_own_error(model, message):
    with pytest.raises(InputError, match=message):
        built(model)


def test_data_size_is_suggested_only_where_it_would_help():
    for width, hint in (
        (784, "It takes 28×28, and data.size resizes them$"),
        (785, r"\.py:\d+\)$"),
    ):
        with pytest.raises(InputError, match=f"fails on inputs of 1×32×32: .*{hint}"):
            tiny.run("out", {"model": nn.Sequential(nn.Flatten(), nn.Linear(width, 10))})


def counting(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return zoo.Small.forward(self, x)


@pytest.mark.parametrize(
    ("model", "warning"),
    [
        (with_forward(lambda self, x: zoo.Small.forward(self, x).softmax(1)), "end in a softmax"),
        (with_forward(lambda self, x: zoo.Small.forward(self, x).log_softmax(1)), None),
        (with_forward(lambda self, x: [zoo.Small.forward(self, x)] * 2), "The first is taken"),
        (with_forward(lambda self, x: self.maps(x).mean((2, 3))), "8 outputs, and the data only 4"),
        (with_forward(counting), "changes the model's calls, which no checkpoint holds"),
    ],
)
@pytest.mark.figures
def test_what_trains_but_looks_wrong_gets_one_warning(model, warning, caplog):
    tiny.run("out", {**ZOO, "model": model, "rounds": 1})
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("model", "allowed", "taken"),
    [(zoo.Small, True, True), (zoo.Small, False, False), (zoo.Quickstart, True, False)],
)
def test_channels_last_is_for_models_that_take_it(model, allowed, taken):
    made = built(model, runtime={"channels_last": allowed})
    weight = next(p for p in made.network.model.parameters() if p.ndim == 4)
    inputs = next(made.data.pool.in_order(2)).inputs
    assert weight.is_contiguous() == inputs.is_contiguous() != taken


def test_a_model_written_for_channels_last_still_gets_it():
    def by_pixel(self, x):
        return self.out(self.maps(x).permute(0, 2, 3, 1).view(-1, 8).view(len(x), -1, 8).mean(1))

    assert built(with_forward(by_pixel)).network.spec.traits.channels_last


def test_a_tied_model_saved_by_save_model_loads():
    save_model(saved := zoo.Small(), "tied.safetensors")
    assert len(load_file("tied.safetensors")) < len(saved.state_dict())
    model = built({"name": zoo.Small, "weights": "tied.safetensors"}).network.model
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_norm_with_two_names_stays_local_under_both():
    norm = nn.BatchNorm1d(4)
    model = nn.Sequential(zoo.Small(), nn.Sequential(norm), norm)
    assert all(name.startswith("0.") for name in built(model, strategy="fedbn").strategy.weights)


@pytest.mark.parametrize("name", ["CausalAttention", "Fourier", "bfloat16"])
@pytest.mark.parametrize(
    "overrides",
    [
        {"strategy": "fednova"},
        {"strategy": "ditto", "client.optimizer": "adam", "runtime.lanes": 2},
        {"strategy": {"name": "fedyogi", "weighting": "median", "filter": "loss", "mu": 0.1}},
        {"strategy": "flwr.server.strategy:FedAvg"},
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_unusual_tensors_pass_the_other_methods_too(name, overrides):
    changes = {"model": zoo.MODELS[name], "partition.server_per_class": 1, "rounds": 2}
    tiny.run("out", ZOO | changes | overrides)
    assert not any("failed" in line for line in tiny.lines("out"))
    start, found = built(zoo.MODELS[name]).strategy.weights, load_file("out/model.safetensors")
    for key, first in start.items():
        assert found[key].dtype == first.dtype and found[key].isinf().equal(first.isinf())
    assert any(not found[key].equal(first) for key, first in start.items())


def test_a_mask_hides_no_divergence():
    with pytest.raises(RunError, match="is not finite"):
        tiny.run("out", ZOO | {"model": zoo.CausalAttention, "client.lr": 1e30})


def test_a_bfloat16_model_has_one_hash_over_grpc_too(deploy):
    images = np.random.default_rng(0).integers(256, size=(24, 32, 32, 3), dtype="u1")
    np.savez("d.npz", x_train=images, y_train=np.arange(24) % 4)
    overrides = {**ZOO, "data": {"name": "npz", "root": "d.npz"}, "model": "zoo:bfloat16"}
    deployment = deploy(overrides := overrides | {"strategy": {"name": "scaffold", "mu": 0.1}})
    processes = deployment.server(), deployment.client("0-5")
    tiny.run("simulated", overrides)
    for process in processes:
        ends(process)
    assert tiny.outcome("out") == tiny.outcome("simulated")


@pytest.mark.parametrize(
    ("name", "size", "heads"),
    [
        ("timm:deit_tiny_distilled_patch16_224", 224, {"body.head", "body.head_dist"}),
        ("timm:levit_128s", 224, {"body.head", "body.head_dist"}),
        ("torchvision:squeezenet1_1", 32, {"body.classifier"}),
    ],
)
def test_a_librarys_model_without_one_linear_head_trains(name, size, heads):
    np.savez("d.npz", x_train=np.zeros((4, 8, 8), "u1"), y_train=np.arange(4))
    config = {
        "data": {"name": "npz", "root": "d.npz", "size": size},
        "partition": {"kind": "iid", "clients": 1, "holdout": 0.5},
        "model": {"name": name, "pretrained": False},
        **{"strategy": "fedper", "clients_per_round": 1, "rounds": 1, "runtime": "local"},
    }
    assert flwr_baselines.run(config, "out", progress=False)["personal_val_loss"] > 0
    state = load_file("out/checkpoint/clients/0/1.safetensors")
    assert {".".join(key.removeprefix("local/").split(".")[:2]) for key in state} == heads
