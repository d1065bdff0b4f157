"""A sweep's runs take turns on the same Ray workers, and get what new workers would give."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import tiny

import flwr_baselines
from flwr_baselines.sweeps import runner


class Telling(flwr_baselines.Client):
    def after_training(self, ctx):
        ctx.log("worker", os.getpid())


@pytest.mark.slow
def test_runs_share_their_worker_until_it_dies_and_give_the_local_results(monkeypatch):
    base = tiny.CONFIG | {"rounds": 2, "client": {"name": "test_kept_workers:Telling"}}
    variants = {
        "a": {"strategy": "fedper"},
        "b": {"client.lr": 1e30},
        "c": {"model": "lenet", "model.freeze": "head"},
        "d": {"strategy": "fedadam"},
    }
    workers, run_one = {}, runner.run_one

    def noting(run):
        if run.label.startswith("d"):
            os.kill(workers["c"], signal.SIGKILL)
        outcome = run_one(run)
        if not run.label.startswith("b"):
            workers[run.label[0]] = round(tiny.lines(run.folder)[0]["worker"])
        return outcome

    plan = {"base": base, "variants": variants}
    flwr_baselines.sweep(plan, "local", progress=False)
    monkeypatch.setattr(runner, "run_one", noting)
    on_ray = {"runtime": {"engine": "ray", "workers": 1}}
    flwr_baselines.sweep(plan, "ray", overrides=on_ray, progress=False)

    assert workers["a"] == workers["c"] != workers["d"] and os.getpid() not in workers.values()
    assert next(Path("ray").glob("b,*")).joinpath("diverged.txt").exists()
    for name in "acd":
        (ray,), (local,) = (Path(out).glob(f"{name},*") for out in ("ray", "local"))
        assert tiny.outcome(ray) == tiny.outcome(local)
    assert not psutil.pid_exists(workers["d"]) or psutil.Process(workers["d"]).status() == "zombie"
