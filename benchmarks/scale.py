"""How time and memory grow with a collection, and how soon the command answers."""

import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import report, run_module
from benchmarks.photos import write_ebird_manifest, write_photos
from benchmarks.trials import make_trial
from search_spaces.config.settings import Dataset, Model, Settings
from search_spaces.config.study import Source, Split
from search_spaces.config.training import Training
from storage.collection.loading import load_collection


def memory(scratch: Path, collection: Path | None) -> None:
    """Fine-tune for an epoch on 8,000 images, and on a tenth of them, from a cold cache."""
    images = write_photos(scratch / "many", 10, 802, (160, 120))
    model = Model(name="resnet18", weights="random", image_size=32)
    peaks = []
    for each in (80, 800):
        dataset = Dataset(shape="uniform", classes=10, images=each)
        settings = Settings(dataset=dataset, model=model, training=Training(max_epochs=1))
        folder = make_trial(scratch / f"memory-{each}", images, settings, Split(test=1, val=1))
        peaks.append(run_module("trainables.trial", folder.path.url, scratch=scratch).memory)
        folder.cache.remove()
    details = f"{peaks[1] / 2**20:,.0f} MiB on 8,000 images against {peaks[0] / 2**20:,.0f} MiB on 800"
    report(
        "A fine-tune's peak private memory, over that on a tenth of the images",
        peaks[1] / peaks[0],
        1.2,
        details,
        at_most=True,
    )


def checking(scratch: Path, collection: Path | None) -> None:
    """Check 8,000 images and 800, with no cache."""
    seconds = []
    for name, each in (("few", 80), ("many", 802)):
        images = write_photos(scratch / name, 10, each, (160, 120))
        began = time.perf_counter()
        load_collection(Source(path=str(images)))
        seconds.append(time.perf_counter() - began)
    report(
        "Checking ten times the images, times the time",
        seconds[1] / seconds[0],
        12,
        f"{seconds[1]:.2f} s against {seconds[0]:.2f} s",
        at_most=True,
    )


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
    planned = run_module("orchestrator", "plan", study, "--annotations-only", "--json", scratch=scratch)
    report(
        "Planning 4.1 million rows, in seconds", planned.seconds, None, f"{planned.memory / 2**30:.1f} GiB"
    )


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
        seconds = run_module("orchestrator", "check", manifest, *options, scratch=scratch).seconds
        report(f"check with split.scope {scope}, in seconds", seconds, None, f"{len(table):,} rows")


def startup(scratch: Path, collection: Path | None) -> None:
    """Time `longtail --help`."""
    seconds = sorted(run_module("orchestrator", "--help", scratch=scratch).seconds for _ in range(5))[2]
    report("longtail --help, in seconds", seconds, 0.5, "median of 5", at_most=True)
