"""What a run makes of the GPUs that it finds. Those here are described, or Ray's logical ones."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import tiny
import torch
from processes import flower_environment
from torch import nn

import flwr_baselines
from flwr_baselines import InputError
from flwr_baselines.runtimes import hardware
from flwr_baselines.runtimes.backends import Simulated

BUILT_FOR = ["sm_75", "sm_80", "sm_90", "sm_100"]


def describe_gpus(monkeypatch, count, capability=(9, 0), built_for=BUILT_FOR):
    facts = {
        "is_available": count > 0,
        "device_count": count,
        "get_arch_list": built_for,
        "get_device_capability": capability,
        "get_device_name": "Some GPU",
    }
    for name, value in facts.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr("flwr_baselines.runtimes.backends.usable_cores", lambda: 16)


@pytest.mark.parametrize(
    ("gpus", "runtime", "where"),
    [
        (0, {}, "on 10 Ray workers (cpu)"),
        (1, {}, "in this process (cuda:0)"),
        (2, {}, "on 2 Ray workers (cuda:0, cuda:1)"),
        (2, {"device": "cuda:1"}, "in this process (cuda:1)"),
        (1, {"workers": 3}, "on 3 Ray workers (cuda:0)"),
        (1, {"device": "cpu"}, "on 10 Ray workers (cpu)"),
        (1, {"engine": "ray"}, "on 4 Ray workers (cuda:0)"),
        (2, {"engine": "local"}, "in this process (cuda:0)"),
    ],
)
def test_the_engine_follows_the_gpus(gpus, runtime, where, monkeypatch):
    describe_gpus(monkeypatch, gpus)
    assert Simulated(flwr_baselines.load_config({"runtime": runtime})).where == where


def test_an_address_means_ray_also_on_one_gpu(monkeypatch):
    describe_gpus(monkeypatch, 1)
    assert hardware.uses_ray(flwr_baselines.load_config({"runtime.address": "auto"}).runtime)


@pytest.mark.parametrize(
    ("capability", "built_for", "runs"),
    [
        ((8, 9), BUILT_FOR, True),
        ((6, 1), BUILT_FOR, False),
        ((7, 0), BUILT_FOR, False),
        ((12, 0), BUILT_FOR, False),
        ((12, 0), [*BUILT_FOR, "compute_100"], True),
        ((9, 4), ["gfx942"], True),
    ],
)
def test_a_gpu_without_kernels_is_named_before_any_training(
    capability, built_for, runs, monkeypatch
):
    describe_gpus(monkeypatch, 1, capability, built_for)
    if runs:
        assert hardware.choose_devices("auto") == [torch.device("cuda", 0)]
        return
    message = rf"runtime\.device: torch .* no kernels for the Some GPU \(sm_{capability[0]}"
    with pytest.raises(InputError, match=message):
        tiny.run("out", {"runtime.device": "auto"})
    assert not Path("out").exists()


class Scattering(nn.Linear):
    """`put_` has no deterministic form on any device."""

    def __init__(self, classes):
        super().__init__(1024, classes)

    def forward(self, images):
        first = images.new_zeros(1, dtype=torch.int64)
        return super().forward(images.flatten(1).clone().put_(first, first.float()))


@pytest.fixture
def governed(gpu):
    return {"runtime.device": gpu, "rounds": 1}


def test_a_layer_without_a_deterministic_form_trains_with_a_warning(governed, caplog):
    overrides = governed | {"model": "test_gpu_settings:Scattering", "runtime.lanes": 2}
    tuning = tiny.run("auto", overrides)["tuning"]
    assert "will not repeat bit for bit: the model uses put_" in caplog.text
    assert not tuning["deterministic"] and tuning["lanes"] and "failed" not in tiny.lines("auto")[0]
    caplog.clear()
    tiny.run("false", overrides | {"runtime.deterministic": False})
    assert "will not repeat" not in caplog.text
    with pytest.raises(InputError, match=r"runtime\.deterministic: the model uses put_"):
        tiny.run("true", overrides | {"runtime.deterministic": True})


def switches():
    backends = torch.backends
    strict = torch.are_deterministic_algorithms_enabled()
    return strict, backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32


def test_a_run_sets_the_numerics_and_gives_the_callers_back(governed, request):
    torch.backends.cuda.matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    seen = []
    overrides = governed | {"runtime.tf32": False}
    summary = tiny.run("out", overrides, on_round=lambda line: seen.append(switches()))
    assert seen == [(True, False, False)] and switches() == (False, True, True)
    assert (summary["tuning"]["deterministic"], summary["tuning"]["tf32"]) == (True, False)


def under_own_ray(script, tmp_path, **variables):
    """The caller's Ray has four GPUs that exist only in its books."""
    start = """
import ray, tempfile
temp = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
ray.init(
    "local", num_cpus=12, num_gpus=4, include_dashboard=False, _temp_dir=temp.name,
    _system_config={"enable_worker_prestart": False},
)
"""
    environment = os.environ | flower_environment(tmp_path / "home") | variables
    command = [sys.executable, "-c", start + script + "\nray.shutdown()"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [line[6:] for line in result.stdout.splitlines() if line.startswith("FOUND ")]


@pytest.mark.slow
def test_a_clusters_workers_are_spread_over_all_of_its_gpus(tmp_path):
    script = """
import os
from flwr_baselines.runtimes import ray_placement

@ray.remote
class Worker:
    def gpus(self):
        return os.environ["CUDA_VISIBLE_DEVICES"]

for count in (6, 3, 10):
    with ray_placement.on_cluster(count, gpus=4, threads=1) as options:
        workers = [Worker.options(**each).remote() for each in options]
        print("FOUND", *ray.get([worker.gpus.remote() for worker in workers], timeout=120))
"""
    found = under_own_ray(script, tmp_path, CUDA_VISIBLE_DEVICES="0,1,2,3")
    loads = [sorted(Counter(line.split()).values()) for line in found]
    assert loads == [[1, 1, 2, 2], [1, 1, 1], [2, 2, 3, 3]]


@pytest.mark.slow
def test_workers_under_the_callers_ray_see_the_callers_gpus(tmp_path):
    script = """
import os, tiny, torch, flwr_baselines
from flwr_baselines.runtimes import ray_placement

class Looking(flwr_baselines.Client):
    def after_training(self, ctx):
        ctx.log("gpus", os.environ.get("CUDA_VISIBLE_DEVICES", "").count("7"))

place = ray_placement.on_this_machine
ray_placement.on_this_machine = lambda devices: place([torch.device("cuda", 0)])
keys = {"client": "__main__:Looking", "rounds": 1, "runtime": {"engine": "ray", "workers": 1}}
tiny.run("out", keys)
print("FOUND", tiny.lines("out")[0]["gpus"])
"""
    assert under_own_ray(script, tmp_path, CUDA_VISIBLE_DEVICES="7,17,27,37") == ["4.0"]
