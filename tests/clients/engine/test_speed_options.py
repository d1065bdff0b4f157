"""Every method under every option for speed: it is used, or stays off with the true reason."""

import pytest
import sampled
import tiny
import torch
from torch import nn

from flwr_baselines import Client, ComposedStrategy, Method, registry

ON_A_CPU = {"batch_clients": 2, "conv_kernel": True, "precision": "bf16", "lanes": 2}
ON_A_GPU = {"batch_clients": 2, "gpu_kernels": True, "fast": True}
METHODS = [*registry.METHODS, "test_speed_options:OWN"]
# Tracing and the stand-in GPU are slow, so `make test` takes only the least alike methods.
UNLIKE = {"fedavg", "moon", "ditto", "fedsam", "fedproto", "test_speed_options:OWN"}
MOSTLY_SLOW = sampled.mostly_slow(METHODS, UNLIKE)
UNSTACKABLE = {
    *("ditto", "moon", "centralised", "fedntd", "feddecorr", "fedrep", "apfl", "pfedme"),
    *("per_fedavg", "fedrod", "fedproto", "test_speed_options:OWN"),
    *("heterofl", "fedrolex", "fedgh", "fedtgp", "fedmd"),
}
SMALL = {
    "model": "test_speed_options:Net",
    "rounds": 2,
    "clients_per_round": 3,
    "partition": {"clients": 4, "kind": "iid", "quantity_beta": None, "keep": 0.05},
    "client": {"batch_size": 8, "lr": 0.02},
    "evaluation": {"every": 0, "personalise": False},
}


class Net(tiny.Net):
    """With a layer for each kernel but the fused norm, which is slow to interpret."""

    def __init__(self, classes):
        super().__init__(classes, 1)
        stem = [nn.AvgPool2d(3), nn.Conv2d(1, 4, 3), nn.MaxPool2d(2)]
        self.body = nn.Sequential(*stem, nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten())


class Sending(ComposedStrategy):
    def extras(self):
        return {"offsets": torch.arange(10.0, device=self.device)}

    def client_config(self, server_round):
        return {"share": 0.1}


class Reading(Client):
    replayable = True

    def loss(self, ctx, batch):
        logits = ctx.model(batch.inputs) + ctx.config["share"] * ctx.extras["offsets"]
        return nn.functional.cross_entropy(logits, batch.labels)


OWN = Method(Sending, Reading)


@pytest.fixture
def quick_compiler(monkeypatch):
    """Tracing is what differs between methods. test_batched_clients.py has the real backend."""
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **keys: compile(f, backend="eager", **keys))
    yield
    torch.compiler.reset()


def assert_each_is_used(options, method, device, caplog):
    overrides = SMALL | tiny.choosing(method, SMALL["model"]) | {"runtime.device": device}
    tiny.run("plain", overrides)
    for option, value in options.items():
        caplog.clear()
        tuning = tiny.run(option, overrides | {f"runtime.{option}": value})["tuning"]
        if option == "batch_clients" and method in UNSTACKABLE:
            assert tuning[option] == 1 and "does not declare itself stackable" in caplog.text
        elif option == "batch_clients" and method in (
            "fedex_lora",
            "flora",
        ):  # Their layers have hooks.
            assert tuning[option] == 1 and "a stack" in caplog.text
        else:
            assert "stays off" not in caplog.text, option
            assert tuning["lanes"] if option == "fast" else tuning[option] == value
        if option in ("lanes", "fast"):
            assert tiny.outcome(option) == tiny.outcome("plain")
        assert tiny.outcome(option)[2] == pytest.approx(tiny.outcome("plain")[2], rel=0.05), option


@pytest.mark.parametrize("method", sampled.mostly_slow(METHODS, sampled.LEAST_ALIKE | UNLIKE))
def test_a_method_runs_under_every_option_for_a_cpu(method, caplog):
    assert_each_is_used(ON_A_CPU, method, "cpu", caplog)


@pytest.mark.parametrize("method", MOSTLY_SLOW)
def test_a_method_runs_under_every_option_for_a_gpu(method, gpu, caplog):
    assert_each_is_used(ON_A_GPU, method, gpu, caplog)


@pytest.mark.parametrize("method", MOSTLY_SLOW)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.real_gpu)])
def test_a_method_runs_compiled(method, device, quick_compiler, caplog):
    assert_each_is_used({"compile": True}, method, device, caplog)


@pytest.mark.parametrize("method", ["ditto", "feddyn", "moon", "centralised"])
def test_fast_on_a_cpu_takes_what_the_method_allows(method, monkeypatch):
    monkeypatch.setattr("flwr_baselines.assembly.trials.speed.usable_cores", lambda: 2)
    tuning = tiny.run("out", SMALL | {"strategy": method, "runtime.fast": True})["tuning"]
    assert tuning["conv_kernel"] and not tuning["lanes"]
    assert tuning["batch_clients"] == (1 if method in UNSTACKABLE else 2)


def test_flowers_own_strategy_is_checked_by_its_first_instruction_too():
    strategy = {"name": "flwr.server.strategy:FedProx", "proximal_mu": 0.5}
    in_lanes = tiny.run("lanes", SMALL | {"strategy": strategy, "runtime.lanes": 2})
    assert in_lanes["tuning"]["lanes"] == 2
    assert in_lanes["weights_sha256"] == tiny.weights_hash("plain", SMALL | {"strategy": strategy})
