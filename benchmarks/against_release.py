"""The same work here and in an earlier release, which is taken from this repository's history."""

import json
import shutil
import subprocess
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import Finished, report, run_module
from benchmarks.photos import write_ebird_manifest, write_photos
from search_spaces.config.families import INCEPTION

RELEASES = {"0.1": "0bb08a0", "0.2": "bb3ba56"}
PILE_IMAGES = 3000


def _tree_of(release: str, scratch: Path) -> Path:
    tree = scratch / f"release-{release}"
    if not tree.exists():
        archive = subprocess.run(
            ["git", "archive", RELEASES[release]], check=True, capture_output=True
        ).stdout
        tree.mkdir()
        subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
        shutil.copy(Path(__file__).with_name("crops.py"), tree / "benchmarks")
        run_module("compileall", "-q", tree, scratch=scratch)
    return tree


def _run_in(release: str, module: str, *arguments: object, scratch: Path) -> Finished:
    with chdir(_tree_of(release, scratch)):  # `python -m` looks in the current folder first
        return run_module(module, *arguments, scratch=scratch)


def _now_and_then(scratch: Path, *arguments: object) -> tuple[Finished, Finished]:
    then = _run_in("0.1", "orchestrator", *arguments, scratch=scratch)
    return run_module("orchestrator", *arguments, scratch=scratch), then


def small_images(scratch: Path, collection: Path | None) -> None:
    """Fit DINOv2 at 112 pixels in each release, and time `predict` with that model on a pile of small images."""
    work = scratch / "small-images"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    pile = collection or write_photos(scratch / "photos-thumbnails", 10, PILE_IMAGES // 10, (96, 72))
    labelled = write_photos(scratch / "photos-10x10-thumbnails", 10, 10, (96, 72))
    seconds = []
    for name, run in (("now", run_module), ("then", partial(_run_in, "0.2"))):
        options = ["--workspace", work / f"{name}-workspace", "--set", "model.image_size=112", "--minutes", 0]
        run("orchestrator", "fit", labelled, "-o", work / name, *options, scratch=work)
        arguments = ["predict", work / name, pile, "-o", work / f"{name}.csv"]
        seconds.append(run("orchestrator", *arguments, scratch=work).seconds)
    now, then = seconds
    details = f"{len(pd.read_csv(work / 'now.csv')):,} images: {now:.0f} s against {then:.0f} s"
    report("predict with DINOv2 on small images, times faster than release 0.2", then / now, 3, details)


def training_crops(scratch: Path, collection: Path | None) -> None:
    """Make pretrained Inception's training crops from 1,024-pixel JPEGs, on one core."""
    photos = write_photos(scratch / "photos-2x66", 2, 66, (1024, 768))
    augment = json.dumps({"resizer": INCEPTION.training["augment.resizer"]})
    now, then = (
        float(run("benchmarks.crops", photos, scratch / f"crops-{name}", settings, scratch=scratch).output)
        for name, run, settings in (("now", run_module, augment), ("then", partial(_run_in, "0.2"), "{}"))
    )
    details = f"{now:.0f} against {then:.0f} a second"
    report("Training crops at 299 pixels, times the rate of release 0.2", now / then, 3, details)


def _manifest_file(scratch: Path, name: str) -> Path:
    """Keep a table away from other rows' images, among which Longtail would search for its files."""
    folder = scratch / "manifests"
    folder.mkdir(exist_ok=True)
    return folder / name


def planning(scratch: Path, collection: Path | None) -> None:
    """Plan the `tails` template on 4.1 million rows."""
    manifest = write_ebird_manifest(_manifest_file(scratch, "ebird.csv"), scale=0.01)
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
    manifest = _manifest_file(scratch, "classes.csv")
    table.to_csv(manifest, index=False)
    for scope in ("class", "collection"):
        options = ["--annotations-only", "--set", f"split.scope={scope}"]
        now, then = _now_and_then(scratch, "check", manifest, *options)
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
