"""A seeded sample of method × task × feature × path, on the stand-in GPU.

The stand-in computes with the CPU's kernels. So a run on it, stopped and resumed, must give all
that the CPU's plain path gives, and must do nothing that CUDA would refuse.
"""

import pickle
import random

import made_up
import pytest
import stand_in_gpu
import tiny
import updates

import flwr_baselines
from flwr_baselines import InputError, registry
from flwr_baselines.runtimes import simulation, wire

IN_CI, UNDER_SLOW = 15, 400
NOISE = {"clip": 0.3, "noise_multiplier": 0.05}
CLOCK = {"speed": "lognormal", "bandwidth": 1e6, "dropout": 0.2}
FEATURES = {
    "none": {},
    "client privacy": {"privacy": NOISE},
    "adaptive privacy": {"privacy": NOISE | {"clip_quantile": 0.5}},
    "example privacy": {"privacy": NOISE | {"level": "example"}},
    **{
        name: {"compression": {"up": name, "down": name, "error_feedback": True}}
        for name in registry.COMPRESSORS
    },
    **{name: {"attack": {"name": name, "share": 0.4}} for name in registry.ATTACKS},
    "clock": {"system": CLOCK},
    "personalise": {"evaluation.personalise": True, "partition.test": 0.2},
    "after training": {"evaluation.after_training": True},
    "local options": {"client": {"momentum": 0.9, "clip_norm": 1, "micro_batches": 2}},
    "adam": {"client": {"optimizer": "adam", "lr": 0.01}},
    "frozen head": {"model.freeze": "head"},
    "own transform": {"transforms": ["updates:Smoothed"]},
}
PATHS = {
    "plain": {},
    "lanes": {"lanes": 2, "cuda_graphs": False},
    "graphs": {"lanes": "auto"},
    "data on the host": {"lanes": "auto"},
    "as on Ray": {"lanes": "auto"},
}
# The documented reasons for lanes to stay off.
MAY_STAY_OFF = ("DP-SGD", "replayable", "own run_round", "form of Adam", "differ in length")


def sample(count):
    """Each factor is dealt from a shuffled deck, so that every value comes up as soon as it can."""
    rng = random.Random(0)

    def dealt(values):
        while True:
            yield from rng.sample(list(values), len(values))

    tasks = ["images", "images", *made_up.TASKS]
    decks = [dealt(values) for values in (registry.METHODS, tasks, FEATURES, PATHS)]
    for number in range(count):
        case = [next(deck) for deck in decks]
        marks = pytest.mark.slow if number >= IN_CI else ()
        yield pytest.param(*case, id=f"{number}-{'-'.join(case)}", marks=marks)


def config_of(method, task, feature):
    small = {"rounds": 2, "client.max_steps": 3, "evaluation.every": 1}
    small |= {"evaluation.personalise": False}
    if task == "images":
        images = {"partition": {"clients": 4, "keep": 0.1}, "clients_per_round": 3}
        base = flwr_baselines.load_config(tiny.CONFIG, images | {"client.batch_size": 8})
        small |= updates.GROUPED if "privacy" in feature else {}
    else:
        base = made_up.config(task)
    chosen = tiny.choosing(method, small.get("model.name", "tiny:Net"))
    chosen = chosen if task == "images" else {"strategy": chosen["strategy"]}
    return flwr_baselines.load_config(base, small | chosen | FEATURES[feature])


def as_on_ray(pool, jobs):
    """What a Ray pool and its worker do with each job, but in this process."""

    def carried(message):
        return pickle.loads(pickle.dumps(wire.pack(message)))

    for job in jobs:
        frozen = wire.frozen_of(job.shared)
        shared = wire.unpack(carried(job.shared), stand_in_gpu.state.GPU, frozen)
        done = pool._worker.do(job.method, shared, wire.unpack(carried(job.own()), frozen=frozen))
        yield wire.unpack(carried(done), frozen=frozen)


def trained_on_the_cpu(method, task, feature):
    """Where the three do not combine, the feature goes, and then the task."""
    for case in ((task, feature), ("images", feature), (task, "none")):
        try:
            flwr_baselines.run(config := config_of(method, *case), "cpu", progress=False)
        except InputError:
            continue
        return config
    flwr_baselines.run(config := config_of(method, "images", "none"), "cpu", progress=False)
    return config


@pytest.mark.parametrize(("method", "task", "feature", "path"), list(sample(UNDER_SLOW)))
def test_it_gives_the_cpus_result(method, task, feature, path, caplog, monkeypatch):
    config = trained_on_the_cpu(method, task, feature)
    usual = set(caplog.messages)
    on_gpu = flwr_baselines.load_config(config, {"runtime": {"device": "cuda", **PATHS[path]}})
    if path == "as on Ray":
        monkeypatch.setattr(simulation.LocalPool, "map", as_on_ray)
        monkeypatch.setattr(simulation.LocalPool, "remote", True)
    with stand_in_gpu.installed(1 if path == "data on the host" else 2**36) as refusals:
        flwr_baselines.run(on_gpu, "gpu", overrides={"rounds": 1}, progress=False)
        tiny.resume("gpu", rounds=2)
    assert not refusals
    for warning in set(caplog.messages) - usual:
        assert any(reason in warning for reason in MAY_STAY_OFF), warning
    assert tiny.timeless("gpu")[-1] == tiny.timeless("cpu")[-1]
    assert tiny.summary("gpu")["weights_sha256"] == tiny.summary("cpu")["weights_sha256"]
