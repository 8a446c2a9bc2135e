"""What each of the patches that spare a local Ray its unused processes is worth."""

import statistics
import sys
from contextlib import nullcontext
from pathlib import Path

from benchmarks.measuring import report, run_module

PATCHES = ("without_unused_services", "without_dashboard")
REPEATS = 3


def patches(scratch: Path, collection: Path | None) -> None:
    """Start Ray, run one task and stop: with both patches, and then without each."""
    seconds: dict[str, list[float]] = {left_out: [] for left_out in ("", *PATCHES)}
    for _ in range(REPEATS):
        for left_out, times in seconds.items():
            times.append(run_module("benchmarks.ray_start", left_out, scratch=scratch).seconds)
    ours = statistics.median(seconds[""])
    for patch in PATCHES:
        theirs = statistics.median(seconds[patch])
        details = f"{theirs:.1f} s against {ours:.1f} s, as medians of {REPEATS}"
        report(f"Starting Ray, times as long if {patch} is left out", theirs / ours, None, details)


def _start_and_stop(left_out: str) -> None:
    from orchestrator.execution.ray import session

    if left_out:
        setattr(session, left_out, nullcontext)
    with session.ray_session(None, None, for_ray_train=False):
        import ray

        ray.get(ray.remote(lambda: None).remote())


if __name__ == "__main__":
    _start_and_stop(sys.argv[1])
