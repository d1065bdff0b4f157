"""Finds the cores, memory and open files that this process may use, respecting container limits."""

import math
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import joblib
import psutil

from flwr_baselines.errors import InputError

_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_SPARE_FILES = 100


def usable_cores() -> int:
    """Returns the number of cores that this process may use.

    joblib knows the CPU affinity and the root cgroup, but systemd and Slurm set limits on nested
    cgroups, so those are read too.
    """
    quotas = _cgroup_limits(["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min([int(joblib.cpu_count()), *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory() -> int:
    limits = _cgroup_limits(["memory.max"], ["memory.limit_in_bytes"])
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def free_memory() -> int:
    """Returns the bytes of memory that this process can still take.

    A cgroup's own usage count is not used, because it includes the page cache.
    """
    left = usable_memory() - psutil.Process().memory_info().rss
    return max(min(psutil.virtual_memory().available, left), 0)


def allow_connections(count: int) -> None:
    """Raises the open-file limit for `count` connections. The usual soft limit is only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = count + _SPARE_FILES
    if hard != resource.RLIM_INFINITY and hard < needed:
        raise InputError(
            f"{count:,} clients need {needed:,} open files, but the hard limit is {hard:,}; "
            "have it raised (ulimit -Hn)"
        )
    ample = 2 * needed if hard == resource.RLIM_INFINITY else min(2 * needed, hard)
    # A client that rejoins briefly has two connections.
    if soft != resource.RLIM_INFINITY and soft < ample:
        resource.setrlimit(resource.RLIMIT_NOFILE, (ample, hard))


def _cgroup_limits(version_2: list[str], version_1: list[str]) -> Iterator[list[int]]:
    """Yields the numbers in these files for each enclosing cgroup that sets the limit."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own, names = Path(path.lstrip("/")), version_1 if controllers else version_2
            for group in (own, *own.parents):
                with suppress(OSError, ValueError):  # "No limit" is "max", or -1 in version 1.
                    texts = [(_CGROUPS / controllers / group / name).read_text() for name in names]
                    numbers = [int(word) for text in texts for word in text.split()]
                    if numbers and numbers[0] > 0:
                        yield numbers
