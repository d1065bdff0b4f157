"""Starts a private Ray instance, or joins a user's cluster.

A private instance makes no outside connection and leaves nothing behind.
"""

import logging
import os
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from flwr_baselines.errors import KeyProblem
from flwr_baselines.runtimes import janitor

_log = logging.getLogger(__name__)

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Without this Ray swaps 127.0.0.1 for the machine's routable address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Workers are told their GPU by index, so Ray must not hide any.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
    # Bookkeeping for a dashboard that is off; it grows with every call.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    # The updates of a small model come back sooner in the reply than through the object store.
    "RAY_max_direct_call_object_size": "4000000",
    # Ray lowers its workers' priority, which starves them on a shared machine.
    "RAY_worker_niceness": "0",
}
# A Unix socket's path holds 107 bytes, and Ray adds about 70 to this folder's.
_LONGEST_TEMP_ROOT = 20


@contextmanager
def private_ray(cpus: int) -> Iterator[None]:
    """Runs a private Ray within this context. A Ray that is already running is used and kept."""
    with _environment(_QUIET):
        import ray
    if ray.is_initialized():
        yield
        return
    root = "/tmp" if len(tempfile.gettempdir()) > _LONGEST_TEMP_ROOT else None
    folder = Path(tempfile.mkdtemp(prefix="flwr-", dir=root))
    with ExitStack() as cleanup:
        script = [sys.executable, "-I", "-S", janitor.__file__, str(folder)]
        clearer = cleanup.enter_context(
            subprocess.Popen(script, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
        )
        others = psutil.Process().children()
        cleanup.callback(ray.shutdown)
        # Ray contacts cloud metadata hosts unless this file is in its home folder.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        private = {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}
        with _environment(_QUIET | private), _starting_ray():
            # Ray reads this setting at import, which a caller may have done long ago.
            ray._private.ray_constants.ENABLE_RAY_CLUSTER = False  # noqa: SLF001
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=0,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.CRITICAL,
                _node_ip_address="127.0.0.1",
                _temp_dir=str(folder),
            )
        assert clearer.stdin is not None
        for child in set(psutil.Process().children()) - set(others):
            with suppress(psutil.NoSuchProcess):
                if _is_log_monitor(child):
                    child.kill()
                    child.wait()
                    continue
                for process in (child, *child.children(recursive=True)):
                    clearer.stdin.write(b"%d\n" % process.pid)
                    _warn_if_store_on_disk(process)
        yield


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    """Connects this process to the Ray cluster at `address` within this context."""
    with _environment({"RAY_USAGE_STATS_ENABLED": "0"}):
        import ray
    with ExitStack() as cleanup:
        if not ray.is_initialized():
            try:
                if address != "auto":
                    # Fail fast if nothing listens there. Ray itself would retry for minutes.
                    host, _, port = address.rpartition("/")[2].rpartition(":")
                    socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
                cleanup.callback(ray.shutdown)
                with _starting_ray():
                    ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
            except (OSError, OverflowError, RuntimeError) as error:
                problem = f"cannot join Ray at {address}: {error}"
                raise KeyProblem("runtime.address", problem) from None
        yield


def _warn_if_store_on_disk(process: psutil.Process) -> None:
    for argument in process.cmdline() if sys.platform == "linux" else ():
        key, _, place = argument.partition("=")
        if key == "--plasma_directory" and place != "/dev/shm":
            _log.warning(
                "/dev/shm is too small for Ray, so models pass through the disk under %s, which is "
                "slower. In Docker, raise --shm-size to a third of the memory.",
                place,
            )


def _is_log_monitor(process: psutil.Process) -> bool:
    """Whether this is Ray's log monitor, which we kill because it has no off switch.

    It polls the logs ten times a second for a driver that does not want them.
    """
    return any(argument.endswith("log_monitor.py") for argument in process.cmdline())


@contextmanager
def _environment(settings: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _starting_ray() -> Iterator[None]:
    """Wraps `ray.init` to restore our SIGTERM handler. Ray's would exit without a checkpoint."""
    from ray._private import ray_constants

    # Under `uv run`, Ray would upload the working directory and install the project again.
    if "RAY_ENABLE_UV_RUN_RUNTIME_ENV" not in os.environ:
        ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
