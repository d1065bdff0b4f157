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


def test_ray_workers_that_share_a_gpu_give_the_local_hash():
    pytest.importorskip("ray")
    overrides = {**ON_GPU, "strategy": "scaffold"}
    on_ray = {**overrides, "runtime.engine": "ray", "runtime.workers": 2}
    assert tiny.weights_hash("ray", on_ray) == tiny.weights_hash("local", overrides)


@pytest.mark.parametrize(
    "runtime",
    [
        {"batch_clients": 3},
        {"precision": "bf16"},
        {"cuda_graphs": True},
        {"cuda_graphs": True, "batch_clients": 3, "precision": "bf16"},
    ],
)
def test_each_fast_path_passes_its_own_check_and_repeats(runtime):
    overrides = {**ON_GPU, "strategy": "scaffold", "client.momentum": 0.5, "runtime": runtime}
    summary = tiny.run("first", overrides)
    assert summary["tuning"].items() >= runtime.items()
    assert summary["weights_sha256"] == tiny.weights_hash("second", overrides)
