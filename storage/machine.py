"""The cores and the memory that this process may use, which a container or a Slurm job may limit."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
MALLOC_OPTIONS = {M_TRIM_THRESHOLD: 512 << 20, M_MMAP_THRESHOLD: 32 << 20, M_MMAP_MAX: 65536}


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
    _set_malloc_options(MALLOC_OPTIONS)


@contextmanager
def reusing_large_blocks() -> Iterator[None]:
    """Keep blocks of over 32 MB too, for a while. Updates repeat their sizes, but other work fragments the heap."""
    _set_malloc_options({M_TRIM_THRESHOLD: 2**31 - 1, M_MMAP_MAX: 0})
    try:
        yield
    finally:
        _set_malloc_options(MALLOC_OPTIONS)


def _set_malloc_options(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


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
