"""A private Ray under uv, under a scheduler's signals, and in a container."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from processes import PROGRAM, alive, ends, rounds_done, started, wait_until

ON_RAY = {"runtime": {"engine": "ray", "workers": 1}}


@pytest.mark.slow
def test_uv_run_in_a_folder_with_much_data():
    if not (uv := shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")):
        pytest.skip("needs uv")
    with Path("data.bin").open("wb") as file:
        file.truncate(600 * 2**20)
    config = tiny.write_config("c.yaml", ON_RAY)
    offline = ["--offline", "--no-project", "--no-cache", "--python", sys.executable]
    arguments = [uv, "run", *offline, "python", PROGRAM[1], config]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode == 0 and "Finished 4 rounds" in result.stdout, result.stderr


@pytest.mark.slow
def test_sigterm_to_every_process_at_once_leaves_a_checkpoint_and_nothing_else():
    with started(tiny.write_config("c.yaml", ON_RAY | {"rounds": 10**6}), "--out", "out") as run:
        wait_until(lambda: rounds_done("out") > 2, run)
        family = run.children(recursive=True)
        lines = [member.cmdline() for member in family]
        (folder,) = {Path(line[-1]) for line in lines if "janitor.py" in "".join(line)}
        assert folder.is_dir()
        assert not any("log_monitor" in "".join(line) for line in lines)
        for member in (run, *family):
            member.terminate()
        ends(run, 130)
        wait_until(lambda: not alive(family))
    assert not folder.exists()
    assert Path(f"out/checkpoint/manifest-{rounds_done('out'):08d}.json").exists()


@pytest.mark.slow
def test_a_small_dev_shm_is_warned_of():
    """In a mount namespace of its own; where that is not allowed, Ray is told the size."""
    config, isolated = tiny.write_config("c.yaml", ON_RAY), ["unshare", "-rm", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64m tmpfs /dev/shm"
    arguments = [*isolated, f'{mount} && exec "$@"', "sh", *PROGRAM, config]
    if not shutil.which("unshare") or subprocess.run([*isolated, mount]).returncode:
        told = "import ray; ray._private.utils.get_shared_memory_bytes = lambda: 2**26"
        arguments = [sys.executable, "-c", f"{told}; import flwr_baselines.__main__", config]
    environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0"}
    result = subprocess.run(arguments, capture_output=True, text=True, env=environment)
    assert result.returncode == 0 and "/dev/shm is too small" in result.stderr, result.stderr
