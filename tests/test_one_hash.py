"""A config and a seed give the same weights on every engine, and after any kill."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import tiny
from processes import alive, command, ends, rounds_done, started, wait_until

import flwr_baselines

DEMANDING = {
    "strategy": "fedadam",
    "model": {"name": "resnet20", "norm": "batch"},
    "client.wsm": True,
    "partition.keep": 0.05,
    "rounds": 8,
    "checkpoint.every": 1,
    "evaluation.every": 0,
}
# Client state, a filter, a bandit, dropout and personalisation, all at once.
STATEFUL = {
    "strategy": {"name": "scaffold", "sampler": "thompson", "filter": "loss", "optimizer": "adam"},
    "client": {"wsm": True, "momentum": 0.5},
    "evaluation.personalise": True,
    "checkpoint.every": 7,
    "rounds": 60,
}
RAY = {"runtime.engine": "ray", "runtime.workers": 2}


def assert_same_run(found, expected):
    summaries = [flwr_baselines.resume(out, progress=False) for out in (found, expected)]
    assert {**summaries[0], "wall_seconds": 0} == {**summaries[1], "wall_seconds": 0}
    assert tiny.timeless(found) == tiny.timeless(expected)


def test_local_ray_and_a_killed_run_agree_with_fedadam_batch_norm_and_wsm():
    tiny.run("local", DEMANDING)
    for workers in (1, 2):
        tiny.run(f"ray{workers}", {**DEMANDING, **RAY, "runtime.workers": workers})
        assert_same_run(f"ray{workers}", "local")
    with started(tiny.write_config("c.yaml", DEMANDING), "--out", "killed") as process:
        wait_until(lambda: rounds_done("killed") >= 3, process)
        process.kill()
    assert not Path("killed/summary.json").exists()
    assert_same_run("killed", "local")


@pytest.mark.slow
def test_a_stateful_run_survives_the_death_of_a_worker_and_then_of_the_server():
    tiny.run("local", STATEFUL)
    with started(tiny.write_config("c.yaml", STATEFUL | RAY), "--out", "ray") as process:
        wait_until(lambda: rounds_done("ray") >= 5, process)
        family = process.children(recursive=True)
        next(child for child in family if child.cmdline()[0].startswith("ray::Actor")).kill()
        wait_until(lambda: rounds_done("ray") >= 25, process)
        family += process.children(recursive=True)
        process.kill()
        wait_until(lambda: not alive(family), seconds=60)
    assert "A worker was lost" in process.log.read_text()
    assert not Path("ray/summary.json").exists()
    result = command("resume", "ray", "--set", "runtime.workers=1")
    assert (result.returncode, result.stderr) == (0, "")
    assert_same_run("ray", "local")
    # Only the states that the two checkpoints refer to remain.
    assert all(len(list(own.iterdir())) <= 2 for own in Path("ray/checkpoint/clients").iterdir())


@pytest.mark.parametrize(
    ("engine", "number"),
    [("local", signal.SIGINT), pytest.param("ray", signal.SIGTERM, marks=pytest.mark.slow)],
)
def test_a_signal_saves_every_finished_round_and_exits_130(engine, number):
    overrides = {**STATEFUL, "checkpoint.every": None}
    tiny.run("whole", overrides)
    config = tiny.write_config("c.yaml", {**overrides, "runtime.engine": engine})
    with started(config, "--out", "out", start_new_session=True) as process:
        wait_until(lambda: rounds_done("out") >= 5, process)
        family = process.children(recursive=True)
        os.killpg(process.pid, number)  # as a terminal or a batch scheduler does
        assert process.wait(60) == 130, process.log.read_text()
        wait_until(lambda: not alive(family), seconds=20)
    assert "Traceback" not in process.log.read_text()
    assert Path(f"out/checkpoint/manifest-{rounds_done('out'):08d}.json").exists()
    flwr_baselines.resume("out", overrides={"runtime.engine": "local"}, progress=False)
    assert_same_run("out", "whole")


def test_the_seed_decides_and_the_saved_config_repeats():
    first = tiny.weights_hash("first")
    assert tiny.weights_hash("other", {"seed": 1}) != first
    assert flwr_baselines.run("first/config.yaml", progress=False)["weights_sha256"] == first


def test_the_local_engine_never_imports_ray():
    script = "import sys, tiny; tiny.run('out'); sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def memory_until(last_round, process, out, temp):
    """The most that the run's processes hold meanwhile. Ray must spill nothing."""
    family, most = [process, *process.children(recursive=True)], 0
    while (most == 0 or rounds_done(out) < last_round) and process.poll() is None:
        most = max(most, sum(member.memory_info().rss for member in alive(family)))
        assert not list(Path(temp).glob("*/session_*/ray_spilled_objects*/*"))
        time.sleep(0.05)
    assert most, process.log.read_text()
    return most


@pytest.mark.slow
def test_two_runs_side_by_side_finish_500_rounds_without_a_leak_and_leave_nothing_behind():
    long = {
        **RAY,
        "runtime.workers": 1,
        "rounds": 500,
        "clients_per_round": 1,
        "model": {"name": "own_code:with_ballast", "megabytes": 2},
        "evaluation.every": 0,
    }
    config = tiny.write_config("c.yaml", long)
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as temp,
        started(config, "--out", "first", env=os.environ | {"TMPDIR": temp}) as first,
        started(config, "--out", "second", env=os.environ | {"TMPDIR": temp}) as second,
    ):
        wait_until(lambda: rounds_done("first") >= 5, first)
        family = first.children(recursive=True) + second.children(recursive=True)
        assert list(Path(temp).iterdir())
        early, late = (memory_until(last, first, "first", temp) for last in (250, 490))
        assert late - early < 240 * 2e6 / 4, "one model in four rounds or more is kept"
        ends(first), ends(second)
        assert not alive(family) and not list(Path(temp).iterdir())
    assert tiny.outcome("first") == tiny.outcome("second")
