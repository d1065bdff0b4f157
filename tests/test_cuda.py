"""What only a GPU can show. Tests that take the `gpu` fixture run on one too."""

import warnings

import pytest
import tiny
import torch
from safetensors.torch import load_file

import flwr_baselines
from flwr_baselines import registry

pytestmark = pytest.mark.cuda
ON_GPU = {"runtime.device": "cuda:0"}


@pytest.mark.parametrize("name", registry.METHODS)
def test_every_method_repeats_and_resumes(name):
    overrides = {**ON_GPU, "strategy": name}
    tiny.run("out", {**overrides, "rounds": 2})
    resumed = flwr_baselines.resume("out", overrides={"rounds": 4}, progress=False)
    assert resumed["weights_sha256"] == tiny.weights_hash("whole", overrides)


@pytest.mark.parametrize("model", ["lenet", "vgg11", "resnet18", "vit", "swin"])
def test_every_family_of_models_has_deterministic_kernels(model):
    overrides = {**ON_GPU, "model": model, "rounds": 1, "client.lr": 0.001, "client.wsm": True}
    assert tiny.weights_hash("first", overrides) == tiny.weights_hash("second", overrides)


def test_the_gpu_computes_what_the_cpu_does():
    overrides = {"model.dropout": 0, "rounds": 2}
    tiny.run("cpu", overrides)
    tiny.run("gpu", overrides | ON_GPU)
    on_cpu, on_gpu = (load_file(f"{out}/model.safetensors") for out in ("cpu", "gpu"))
    torch.testing.assert_close(on_gpu, on_cpu, rtol=0.02, atol=2e-3)


@pytest.mark.parametrize("lanes", [0, 2])
def test_ray_workers_that_share_a_gpu_give_the_local_hash(lanes):
    pytest.importorskip("ray")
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
def test_each_fast_path_passes_its_own_check_and_repeats(runtime):
    overrides = {**ON_GPU, "strategy": "scaffold", "client.momentum": 0.5, "runtime": runtime}
    summary = tiny.run("first", overrides)
    assert summary["tuning"].items() >= runtime.items()
    assert summary["weights_sha256"] == tiny.weights_hash("second", overrides)


@pytest.mark.parametrize("model", ["vgg11", "resnet18", "vit"])
def test_fast_takes_the_fused_kernels_and_any_number_of_lanes_gives_one_hash(model):
    overrides = {**ON_GPU, "model": model, "rounds": 3, "client.lr": 0.001, "runtime.fast": True}
    runs = [tiny.run(f"{n}", overrides | {"runtime.lanes": n}) for n in (0, 2, 4)]
    assert [(r["tuning"]["gpu_kernels"], r["tuning"]["lanes"]) for r in runs] == [
        (True, n) for n in (0, 2, 4)
    ]
    assert len({run["weights_sha256"] for run in runs}) == 1


def test_adaptive_pooling_trains_with_a_warning(caplog):
    model = {"name": "torchvision:vgg11", "pretrained": False}
    summary = tiny.run("out", {**ON_GPU, "model": model, "rounds": 1, "client.lr": 0.001})
    assert "will not repeat" in caplog.text and not summary["tuning"]["deterministic"]


@pytest.mark.parametrize("name", ["fedadam", "scaffold", "fedetf"])
def test_the_host_waits_twice_in_a_round_of_lanes(name):
    overrides = {**ON_GPU, "strategy": name, "runtime.lanes": 2, "evaluation.every": 0}

    def watch_round_5(line):
        torch.cuda.set_sync_debug_mode("warn" if line["round"] == 4 else "default")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tiny.run("out", overrides | {"rounds": 6}, on_round=watch_round_5)
    waits = [w for w in caught if "called a synchronizing" in str(w.message)]
    assert 0 < len(waits) <= 2, [(w.filename, w.lineno) for w in waits]
