"""Whole runs on the GPU: a real one under `make gpu-check`, and else the stand-in."""

import warnings
from pathlib import Path

import flower_quickstart
import numpy as np
import pytest
import sampled
import stand_in_gpu
import tiny
import torch
import updates
from by_hand import instruction_for
from safetensors.torch import load_file

from clients import Client, Examples, LocalTraining
from clients.transforms.noise import NoiseSource
from flwr_baselines import ComposedStrategy, RunError, Weighting

ON_GPU = {"runtime.device": "cuda:0"}
# Large models, with as few examples as make a round.
BRIEFLY = {
    "data": {"name": "own_code:stripes", "count": 16, "size": 32},
    "partition": {"kind": "iid", "clients": 2, "keep": 1, "quantity_beta": None},
    "clients_per_round": 2,
    "client": {"lr": 0.001, "batch_size": 2, "max_steps": 1},
    "rounds": 1,
}


@pytest.mark.parametrize("name", sampled.METHODS)
def test_every_method_repeats_and_resumes(gpu, name):
    overrides = {**ON_GPU, **tiny.choosing(name), "partition.keep": 0.05, "clients_per_round": 3}
    overrides |= {"data.augment": False, "evaluation": {"every": 0, "personalise": False}}
    tiny.run("out", {**overrides, "rounds": 1})
    resumed = tiny.resume("out", rounds=2)
    assert resumed["weights_sha256"] == tiny.weights_hash("whole", overrides | {"rounds": 2})


@pytest.mark.parametrize(
    "model",
    [
        "lenet",
        "resnet20",
        *(pytest.param(m, marks=pytest.mark.slow) for m in ("vgg11", "resnet18", "vit", "swin")),
    ],
)
def test_every_family_of_models_has_deterministic_kernels(gpu, model):
    overrides = {**ON_GPU, **BRIEFLY, "model": model, "client.wsm": True}
    first, second = (tiny.run(out, overrides) for out in ("first", "second"))
    assert first["tuning"]["deterministic"]
    assert first["weights_sha256"] == second["weights_sha256"]


def test_the_gpu_computes_what_the_cpu_does(gpu):
    overrides = {"model.dropout": 0, "rounds": 2}
    tiny.run("cpu", overrides)
    tiny.run("gpu", overrides | ON_GPU)
    on_cpu, on_gpu = (load_file(f"{out}/model.safetensors") for out in ("cpu", "gpu"))
    torch.testing.assert_close(on_gpu, on_cpu, rtol=0.02, atol=2e-3)


@pytest.mark.real_gpu
@pytest.mark.parametrize("lanes", [0, 2])
def test_ray_workers_that_share_a_gpu_give_the_local_hash(lanes):
    overrides = {**ON_GPU, "strategy": "scaffold"}
    on_ray = {**overrides, "runtime.engine": "ray", "runtime.workers": 2, "runtime.lanes": lanes}
    assert tiny.weights_hash("ray", on_ray) == tiny.weights_hash("local", overrides)


@pytest.mark.parametrize(
    "runtime",
    [
        {"batch_clients": 3},
        {"precision": "bf16"},
        {"cuda_graphs": True},
        {"lanes": 3, "precision": "bf16"},
    ],
)
def test_each_fast_path_passes_its_own_check_and_repeats(gpu, runtime):
    overrides = {**ON_GPU, "strategy": "scaffold", "client.momentum": 0.5, "runtime": runtime}
    summary = tiny.run("first", overrides | {"rounds": 2})
    assert summary["tuning"].items() >= runtime.items()
    assert summary["weights_sha256"] == tiny.weights_hash("second", overrides | {"rounds": 2})


@pytest.mark.real_gpu  # Triton's interpreter would take hours.
@pytest.mark.parametrize("model", ["vgg11", "resnet18", "vit"])
def test_fast_takes_the_fused_kernels_and_any_number_of_lanes_gives_one_hash(model):
    overrides = {**ON_GPU, "model": model, "rounds": 3, "client.lr": 0.001, "runtime.fast": True}
    runs = [tiny.run(f"{n}", overrides | {"runtime.lanes": n}) for n in (0, 2, 4)]
    assert [(r["tuning"]["gpu_kernels"], r["tuning"]["lanes"]) for r in runs] == [
        (True, n) for n in (0, 2, 4)
    ]
    assert len({run["weights_sha256"] for run in runs}) == 1


def with_adaptive_pooling(classes):
    layers = [torch.nn.Conv2d(1, 2, 3), torch.nn.AdaptiveAvgPool2d(4), torch.nn.Flatten()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(32, classes))


def test_adaptive_pooling_trains_with_a_warning(gpu, caplog):
    summary = tiny.run("out", {**ON_GPU, "model": with_adaptive_pooling, "rounds": 1})
    assert "will not repeat" in caplog.text and not summary["tuning"]["deterministic"]


@pytest.mark.parametrize("name", ["fedadam", "scaffold", "fedetf"])
def test_the_host_waits_twice_in_a_round_of_lanes(gpu, name):
    overrides = {**ON_GPU, "strategy": name, "runtime.lanes": 2, "evaluation.every": 0}
    # From torch 2.14 on, recording a step with dropout is one more wait.
    overrides |= {"model.dropout": 0, "evaluation.personalise": False, "partition.keep": 0.1}

    def watch_round_5(line):
        torch.cuda.set_sync_debug_mode("warn" if line["round"] == 4 else "default")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tiny.run("out", overrides | {"rounds": 6}, on_round=watch_round_5)
    waits = [w for w in caught if "called a synchronizing" in str(w.message)]
    assert 0 < len(waits) <= 2, [(w.filename, w.lineno) for w in waits]


@pytest.mark.parametrize("first_draw_waits", [False, True], ids=["torch 2.11", "torch 2.14"])
def test_dropout_trains_in_lanes_whether_or_not_a_captures_first_draw_waits(first_draw_waits):
    overrides = {"model.dropout": 0.5, "rounds": 2}
    with stand_in_gpu.installed(first_draw_waits=first_draw_waits):
        in_lanes = tiny.run("lanes", overrides | ON_GPU | {"runtime.lanes": 2})
    assert in_lanes["tuning"]["cuda_graphs"]
    assert in_lanes["weights_sha256"] == tiny.weights_hash("plain", overrides)


def median_of(tensor):
    """Along an axis, it has no deterministic form on a GPU."""
    return tensor.median(dim=0).values


class OwnMedian(Weighting):
    streams = False

    def average(self, updates, current):
        held = list(updates)
        return {name: median_of(torch.stack([u.tensors[name] for u in held])) for name in current}


class MedianToScore(ComposedStrategy):
    def model_to_score(self, server_round):
        median_of(self.weights["head.weight"])
        return self.weights


class MedianInRound2(Client):
    def after_training(self, ctx):
        if ctx.round == 2:
            median_of(ctx.parameters["head.weight"])


class MedianToPersonalise(Client):
    def personalise(self, ctx):
        median_of(ctx.parameters["head.weight"])


@pytest.mark.parametrize(
    "overrides",
    [
        {"strategy.weighting": OwnMedian},
        {"strategy": MedianToScore},
        {"client": MedianInRound2},
        {"client": MedianToPersonalise, "evaluation.personalise": True},
    ],
    ids=["weighting", "scoring", "a later round", "personalising"],
)
def test_an_operation_without_a_deterministic_form_is_met_wherever_it_is(gpu, overrides, caplog):
    overrides = ON_GPU | overrides | {"rounds": 2}
    auto = tiny.run("auto", overrides)
    assert caplog.text.count("will not repeat bit for bit: it uses median") == 1
    assert not auto["tuning"]["deterministic"] and not auto["left_out"]
    tiny.run("false", overrides | {"runtime.deterministic": False})
    assert tiny.outcome("auto")[2] == pytest.approx(tiny.outcome("false")[2], rel=1e-4)
    assert (
        tiny.lines("auto", "clients.jsonl")[0]["draws"]
        == tiny.lines("false", "clients.jsonl")[0]["draws"]
    )
    with pytest.raises(RunError, match=r"cannot repeat: it uses median.*runtime\.deterministic"):
        tiny.run("true", overrides | {"runtime.deterministic": True})
    assert not Path("true/summary.json").exists()


class WithOwnNet(flower_quickstart.FlowerClient):
    """It builds its network on the CPU and never mentions a device, as plain Flower allows."""

    def __init__(self, trainloader):
        super().__init__(flower_quickstart.make_net(), trainloader, None, 1)


class MovingItsBatches(flower_quickstart.FlowerClient):
    def __init__(self, net, trainloader, device):
        class Moved(list):
            dataset = trainloader.dataset

        assert trainloader.dataset[0]["img"].is_cpu
        moved = Moved({"img": x.to(device), "label": y.to(device)} for x, y in trainloader)
        super().__init__(net, moved, None, 1)


class MovingTheModel(flower_quickstart.FlowerClient):
    def __init__(self, net, trainloader):
        super().__init__(net.to("cpu"), trainloader, None, 1)


@pytest.mark.parametrize(
    "kind", [WithOwnNet, flower_quickstart.FlowerClient, MovingItsBatches, MovingTheModel]
)
def test_a_flower_client_gets_host_batches_and_trains_wherever_its_network_is(gpu, kind):
    overrides = {"model": flower_quickstart.make_net, "client": {"name": kind}, "rounds": 2}
    tiny.run("cpu", overrides)
    assert not tiny.run("gpu", overrides | ON_GPU)["left_out"]
    on_cpu, on_gpu = (load_file(f"{out}/model.safetensors") for out in ("cpu", "gpu"))
    torch.testing.assert_close(on_gpu, on_cpu, rtol=1e-3, atol=1e-4)


def test_a_model_on_the_gpu_trains_on_examples_that_are_on_the_host(gpu):
    torch.manual_seed(0)
    data, found = Examples(torch.randn(12, 4), torch.arange(12) % 3), []
    instruction = instruction_for(model := torch.nn.Linear(4, 3))
    for device in ("cpu", gpu):
        settings = LocalTraining(lr=0.5, batch_size=5, wsm=True)
        client = Client(model.to(device), data, data, client_id=0, settings=settings)
        arrays, _, _ = client.fit(*instruction.to_flower())
        found.append([*arrays, client.evaluate(arrays, {})[0]])
    for on_cpu, on_gpu in zip(*found, strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, rtol=1e-4, atol=1e-6)
    assert not np.allclose(found[1][0], instruction.tensors["weight"])


@pytest.mark.parametrize("level", ["client", "example"])
def test_under_fast_the_gpu_draws_privacys_noise_and_the_run_still_repeats(gpu, level):
    overrides = ON_GPU | updates.PRIVATE | {"privacy.level": level, "client.max_steps": 2}
    fast = overrides | {"runtime.fast": True, "rounds": 2}
    first, plain = tiny.run("first", fast), tiny.run("plain", overrides | {"rounds": 2})
    assert first["tuning"]["device_noise"] and not plain["tuning"]["device_noise"]
    tiny.run("resumed", fast | {"rounds": 1})
    assert tiny.resume("resumed", rounds=2)["weights_sha256"] == first["weights_sha256"]
    assert first["weights_sha256"] != plain["weights_sha256"]
    assert first["epsilon"] == plain["epsilon"]


def test_noise_on_the_gpu_is_standard_normal_and_a_secrets_noise_stays_numpys(gpu):
    like = torch.zeros(100_000, device=gpu)
    numpys = np.random.default_rng(0).standard_normal(len(like), np.float32)
    own, secret = (
        NoiseSource(0, key, on_device=True).gaussian(np.random.default_rng(0), like).cpu().numpy()
        for key in (None, b"secret")
    )
    assert (secret == numpys).all() and abs(np.corrcoef(own, numpys)[0, 1]) < 0.02
    assert abs(own.mean()) < 0.02 and abs(own.std() - 1) < 0.02
