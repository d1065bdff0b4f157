"""`flwr run .` in Flower's own simulation runtime."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import tiny
from processes import ROOT, flower_environment, free_port


def started_with(marker):
    """The processes, however far detached, that inherited this test's own FLWR_HOME."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("FLWR_HOME") == marker:
                found += [process, *process.children(recursive=True)]
    return found


def test_flwr_run_gives_the_simulations_hash(tmp_path):
    overrides = {
        "strategy": "scaffold",
        "partition.clients": 3,
        "clients_per_round": 2,
        "rounds": 3,
    }
    config = tiny.write_config(tmp_path / "c.yaml", overrides)
    programs = Path(sys.executable).parent
    environment = os.environ | flower_environment(tmp_path / "home")
    environment["PATH"] = f"{programs}{os.pathsep}{environment['PATH']}"
    environment["FLWR_LOCAL_SUPERLINK_HTTP_API_PORT"] = str(free_port())
    arguments = [
        *(programs / "flwr", "run", ROOT, "--stream"),
        *("--run-config", f"config='{config}' out='{tmp_path}/out' set='seed=1 client.lr=0.1'"),
        *("--federation-config", "num-supernodes=3 client-resources-num-cpus=2"),
    ]
    try:
        result = subprocess.run(
            arguments, env=environment, capture_output=True, text=True, timeout=240
        )
    finally:
        # `flwr run` leaves a SuperLink behind.
        for process in started_with(environment["FLWR_HOME"]):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    expected = tiny.weights_hash("simulated", {**overrides, "seed": 1, "client.lr": 0.1})
    assert Path("out/summary.json").exists(), result.stdout + result.stderr
    assert expected in Path("out/summary.json").read_text()
