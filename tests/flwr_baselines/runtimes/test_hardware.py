"""Cores, GPUs and memory: what a run takes, and what it says when they do not suffice."""

import os
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import flwr_baselines
from flwr_baselines import InputError, RunError
from flwr_baselines.datasets.arrays.npz import npz
from flwr_baselines.host import resources
from flwr_baselines.runtimes import hardware
from flwr_baselines.runtimes.backends import Simulated


def workers():
    return int(Simulated(flwr_baselines.load_config({"runtime.device": "cpu"})).where.split()[1])


def join_cgroups(membership, files, monkeypatch):
    for name, text in {**files, "membership": membership}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "_OWN_CGROUPS", Path("membership"))
    monkeypatch.setattr(resources, "_CGROUPS", Path())


def test_a_run_leaves_the_callers_torch_as_it_was():
    torch.manual_seed(3)
    expected, threads = torch.rand(1), torch.get_num_threads()
    torch.manual_seed(3)
    tiny.run("out", {"runtime.threads": threads + 1})
    assert torch.rand(1) == expected and torch.get_num_threads() == threads


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_worker_count_follows_cpu_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert workers() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "300000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "150000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ("0::/job", {"job/cpu.max": "20000 100000"}, 1),
        ("0::/job", {"other/cpu.max": "100000 100000"}, 8),
        (
            "5:memory:/job\n4:cpu,cpuacct:/job",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "-1",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "cpu,cpuacct/job/cpu.cfs_quota_us": "400000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
            },
            4,
        ),
    ],
)
def test_the_worker_count_follows_a_cgroups_quota(membership, files, expected, monkeypatch):
    join_cgroups(membership, files, monkeypatch)
    monkeypatch.setattr("joblib.cpu_count", lambda: 8)
    assert workers() == expected


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": 10**8, "job/step/memory.max": "max"}),
        (
            "4:memory:/job",
            {"memory/job/memory.limit_in_bytes": 10**8, "memory/memory.limit_in_bytes": 2**63},
        ),
    ],
)
def test_refusals_follow_a_cgroups_memory_limit(membership, files, monkeypatch):
    tiny.run("data-in-cache")
    join_cgroups(membership, files, monkeypatch)
    with pytest.raises(InputError, match=r"3 models take 0\.1 GB of the 0\.1 at hand"):
        tiny.run(
            "out", {"model": "resnet18", "clients_per_round": 3, "strategy.weighting": "median"}
        )
    np.savez("small.npz", x_train=np.zeros((4, 8, 8), np.uint8), y_train=np.arange(4))
    with pytest.raises(InputError, match=r"0\.0 GB of memory is free"):
        npz("small.npz")


def test_workers_are_spread_over_the_gpus_several_to_each():
    gpus = [torch.device("cuda", index) for index in range(2)]
    runtime = flwr_baselines.load_config({"runtime": "ray"}).runtime
    assert hardware.place_workers(runtime, gpus, cohort=10, cores=16) == gpus * 4
    assert hardware.place_workers(runtime, gpus, cohort=3, cores=16) == [*gpus, gpus[0]]


def test_a_cohort_that_cannot_fit_in_memory_is_refused_with_the_numbers():
    crowd = {"partition.clients": 10**6, "clients_per_round": 10**6, "model": "resnet18"}
    with pytest.raises(InputError, match=r"1,000,000 models take 44,6\d\d\.\d GB of the"):
        tiny.run("out", {**crowd, "strategy.weighting": "median"})


def test_running_out_of_gpu_memory_names_the_settings_to_lower(monkeypatch):
    def exhausted(self, ctx):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    monkeypatch.setattr(flwr_baselines.Client, "train", exhausted)
    with pytest.raises(RunError, match=r"CUDA out of memory.*lower runtime\.workers"):
        tiny.run("out")
