"""Planning and checking large collections, against release 0.1 from this repository's history."""

import subprocess
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import Finished, report, run_module
from benchmarks.photos import write_ebird_manifest

RELEASE = "0bb08a0"


def _now_and_then(scratch: Path, *arguments: object) -> tuple[Finished, Finished]:
    released = scratch / "release"
    if not released.exists():
        archive = subprocess.run(["git", "archive", RELEASE], check=True, capture_output=True).stdout
        released.mkdir()
        subprocess.run(["tar", "-x", "-C", released], input=archive, check=True)
    with chdir(released):  # `python -m` looks in the current folder first
        run_module("compileall", "-q", ".", scratch=scratch)
        then = run_module("orchestrator", *arguments, scratch=scratch)
    return run_module("orchestrator", *arguments, scratch=scratch), then


def planning(scratch: Path, collection: Path | None) -> None:
    """Plan the `tails` template on 4.1 million rows."""
    manifest = write_ebird_manifest(scratch / "ebird.csv", scale=0.01)
    study = scratch / "tails.yaml"
    study.unlink(missing_ok=True)
    run_module("orchestrator", "init", manifest, "--template", "tails", "-o", study, scratch=scratch)
    write_ebird_manifest(manifest)
    now, then = _now_and_then(scratch, "plan", study, "--annotations-only", "--json")
    details = f"{now.seconds:.0f} s in {now.memory / 2**30:.1f} GiB, against {then.seconds:.0f} s"
    report("Planning 4.1 million rows, times faster than release 0.1", then.seconds / now.seconds, 3, details)


def many_classes(scratch: Path, collection: Path | None) -> None:
    """Check a manifest of 10,000 classes, from 2,000 images down to 5, from 500 groups."""
    labels = np.repeat(np.arange(10_000), np.maximum(5, 2000 * np.arange(1, 10_001) ** -0.6).astype(int))
    groups = np.random.default_rng(0).integers(500, size=len(labels))
    table = pd.DataFrame(
        {"path": [f"{row}.jpg" for row in range(len(labels))], "label": labels, "site": groups}
    )
    table.to_csv(scratch / "classes.csv", index=False)
    for scope in ("class", "collection"):
        options = ["--annotations-only", "--set", f"split.scope={scope}"]
        now, then = _now_and_then(scratch, "check", scratch / "classes.csv", *options)
        sizes = [
            [line for line in run.output.splitlines() if line.startswith("Largest")] for run in (now, then)
        ]
        assert sizes[0] == sizes[1], sizes
        details = f"{len(table):,} rows: {now.seconds:.1f} s against {then.seconds:.0f} s"
        report(
            f"check with split.scope {scope}, times faster than release 0.1",
            then.seconds / now.seconds,
            5,
            details,
        )
