"""Limits on cores and memory, read from files laid out as Linux has them."""

import math

import pytest

from storage.machine import memory_limit, usable_cores

GB = 1 << 30


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def lay_out(membership, files):
        for name, text in {"own": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr("storage.machine.OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("storage.machine.CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    return lay_out


def test_a_containers_limits_hold(cgroups):
    cgroups("0::/", {"cpu.max": "250000 100000", "memory.max": 4 * GB})
    assert (usable_cores(), memory_limit()) == (2, 4 * GB)


def test_a_slurm_jobs_limit_holds_for_its_steps(cgroups):
    files = {"job/memory.max": 32 * GB, "job/step/memory.max": "max", "job/step/cpu.max": "max 100000"}
    cgroups("0::/job/step", files)
    assert (usable_cores(), memory_limit()) == (64, 32 * GB)


def test_the_first_version_of_cgroups_is_read(cgroups):
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/pod/cpu.cfs_quota_us": 50000,
        "cpu,cpuacct/pod/cpu.cfs_period_us": 100000,
        "memory/pod/memory.limit_in_bytes": GB,
    }
    cgroups("3:cpu,cpuacct:/pod\n2:memory:/pod", files)
    assert (usable_cores(), memory_limit()) == (1, GB)


def test_without_cgroups_there_is_no_limit(cgroups):
    assert (usable_cores(), memory_limit()) == (64, math.inf)
