"""How time and memory grow with a collection, and how soon the command answers."""

import time
from pathlib import Path

from benchmarks.measuring import report, run_module
from benchmarks.photos import write_photos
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


def startup(scratch: Path, collection: Path | None) -> None:
    """Time `longtail --help`."""
    seconds = sorted(run_module("orchestrator", "--help", scratch=scratch).seconds for _ in range(5))[2]
    report("longtail --help, in seconds", seconds, 0.5, "median of 5", at_most=True)
