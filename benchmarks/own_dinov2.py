"""What Longtail's own DINOv2 saves over importing transformers for it."""

import shutil
import statistics
import sys
from pathlib import Path

from benchmarks.measuring import report, run_module
from benchmarks.photos import write_photos

REPEATS = 3


def in_fit(scratch: Path, collection: Path | None) -> None:
    """Run a cold default `fit` with each."""
    photos = collection or write_photos(scratch / "photos-10x10-thumbnails", 10, 10, (96, 72))
    seconds: dict[str, list[float]] = {"own": [], "transformers": []}
    work = scratch / "own-dinov2"
    for _ in range(REPEATS):
        for code, times in seconds.items():
            shutil.rmtree(work, ignore_errors=True)
            arguments = ["fit", photos, "-o", work / "model", "--workspace", work / "workspace"]
            times.append(run_module("benchmarks.own_dinov2", code, *arguments, scratch=scratch).seconds)
    ours, theirs = map(statistics.median, seconds.values())
    details = f"{theirs:.1f} s against {ours:.1f} s, as medians of {REPEATS}"
    report("A cold fit, times as long with transformers' DINOv2", theirs / ours, None, details)


if __name__ == "__main__":
    from orchestrator import cli
    from trainables.backbones import dinov2

    if sys.argv.pop(1) == "transformers":
        dinov2.FIXED_SETTINGS["hidden_act"] = None  # no configuration then counts as plain
    cli.main()
