"""The cores and the memory that this process may use, which a container or a Slurm job may limit."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, in bytes
MALLOC_OPTIONS = {-1: 512 << 20, -3: 32 << 20}


def usable_cores() -> int:
    """Count the cores that this process may run on, or those whose time it may take if they are fewer."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        limit = _numbers(folder / "cpu.max") or _numbers(
            folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"
        )
        if limit and limit[0] > 0:
            quota, period = limit
            cores = min(cores, max(1, quota // period))
    return cores


def memory_limit() -> float:
    """Return the most bytes that this process's cgroups allow, which is infinite where they set no limit."""
    limits = [
        limit
        for folder in _cgroup_folders("memory")
        for limit in _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    ]
    return min(limits, default=math.inf)


@cache
def keep_freed_memory() -> None:
    """Have glibc keep freed tensors' memory for the next step, which makes a network on a CPU up to a fifth faster."""
    if platform.libc_ver()[0] == "glibc":
        for option, size in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, size)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and all those above it, in either version. Any of them may hold a limit."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / folder for folder in (own, *own.parents))


def _numbers(*files: Path) -> list[int]:
    """Read the numbers in some files. There are none if a file is absent, or says `max`."""
    with suppress(OSError, ValueError):
        return [int(word) for file in files for word in file.read_text().split()]
    return []
