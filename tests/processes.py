"""The command line as real processes."""

import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from flwr_baselines import cli

ROOT = Path(__file__).parents[1]
PROGRAM = [sys.executable, str(ROOT / "run.py")]


def command(*arguments, **options):
    return subprocess.run(
        [*PROGRAM, *map(str, arguments)], capture_output=True, text=True, timeout=240, **options
    )


@contextmanager
def started(*arguments, **options):
    """A running command, whose stdout and stderr together are in its `log` file."""
    with (log := new_log()).open("w") as file:
        process = psutil.Popen(
            [*PROGRAM, *map(str, arguments)], stdout=file, stderr=file, **options
        )
    with ended_afterwards(process, log):
        yield process


@contextmanager
def forked(*arguments):
    """As `started`, from a process that has imported torch already, which saves seconds each."""
    (log := new_log()).touch()
    with ended_afterwards(Fork([*map(str, arguments)], log), log) as process:
        yield process


class Fork(psutil.Process):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["flwr_baselines.cli", "flwr_baselines.deployment.commands", "own_code", "tiny"]
    )

    def __init__(self, arguments, log):
        self._child = self.context.Process(target=be_program, args=(arguments, {**os.environ}, log))
        self._child.start()
        super().__init__(self._child.pid)

    def poll(self):
        return self._child.exitcode

    def wait(self, timeout=None):
        self._child.join(timeout)
        return self.poll()


def be_program(arguments, environment, log):
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.argv[1:] = arguments
    cli.main()


def copy_stored(name):
    """As `old`, with the modules that it names in the working directory."""
    for module in Path(shutil.copytree(ROOT / "tests/stored" / name, "old")).glob("*.py"):
        shutil.copy(module, ".")


def new_log():
    return Path(f"process-{time.monotonic_ns()}.log").resolve()


@contextmanager
def ended_afterwards(process, log):
    process.log = log
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait(10)


def wait_until(condition, process=None, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        output = process.log.read_text() if process else ""
        assert time.monotonic() < deadline, f"timed out\n{output}"
        assert process is None or process.poll() is None or condition(), f"it ended\n{output}"
        time.sleep(0.01)


def rounds_done(out):
    metrics = Path(out) / "metrics.jsonl"
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def flower_environment(home):
    """What keeps Flower's own runtime, and the Ray that it starts, off the network."""
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "FLWR_HOME": str(home / ".flwr"),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def says(process, text):
    wait_until(lambda: text in process.log.read_text(), process)


def ends(process, status=0):
    """The output of a process, once it has ended with that status."""
    found = process.wait(240)
    output = process.log.read_text()
    assert found == status and "Traceback" not in output, output
    return output
