"""Timing a process, and printing a comparison."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Finished:
    """A process's wall time and CPU time, its peak of private memory in bytes, and its standard output."""

    seconds: float
    cpu_seconds: float
    memory: int
    output: str


def _private_memory(pid: int) -> int:
    with suppress(OSError):
        if match := re.search(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return 1024 * int(match[1])
    return 0


def _cpu_seconds_of_children() -> float:
    return os.times().children_user + os.times().children_system


def run_module(module: str, *arguments: object, scratch: Path) -> Finished:
    """Run `python -m module`, watching its anonymous resident memory, which needs Linux."""
    command: Sequence[str] = [sys.executable, "-m", module, *map(str, arguments)]
    out = scratch / "stdout.txt"
    log = scratch / "stderr.txt"
    peak = 0
    began = time.perf_counter()
    cpu_before = _cpu_seconds_of_children()
    with (
        out.open("w") as stdout,
        log.open("w") as stderr,
        subprocess.Popen(command, stdout=stdout, stderr=stderr) as process,
    ):
        while process.poll() is None:
            peak = max(peak, _private_memory(process.pid))
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
    return Finished(
        time.perf_counter() - began, _cpu_seconds_of_children() - cpu_before, peak, out.read_text()
    )


def report(work: str, ratio: float, target: float | None, details: str, at_most: bool = False) -> None:
    """Print one row: the ratio, whether it meets its target, and what it was made from."""
    verdict = ""
    if target is not None:
        met = ratio <= target if at_most else ratio >= target
        verdict = f" (target {'≤' if at_most else '≥'} {target:g}: {'met' if met else 'MISSED'})"
    print(f"{work}: {ratio:.2f}{verdict}\n    {details}", flush=True)
