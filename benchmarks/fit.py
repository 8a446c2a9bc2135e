"""`longtail fit` from a cold cache, and again after a few more images."""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageOps

from benchmarks.measuring import Finished, report, run_module
from benchmarks.photos import write_photos
from benchmarks.plain_probe import MODEL
from orchestrator.execution.ray.session import environment
from search_spaces.config.settings import Model
from storage.fs.paths import StoragePath
from storage.machine import usable_cores
from trainables.backbones.libraries import describe_backbone, open_backbone

SIZE = 140
NEW_IMAGES = 50
ROUNDS = 2


@contextmanager
def _cold_fit(scratch: Path, collection: Path | None) -> Iterator[tuple[Path, Callable[..., Finished]]]:
    """Yield a copy of the photographs, and a function that fits them. No cache holds anything of them yet."""
    from huggingface_hub.constants import HF_HOME

    source = collection or write_photos(scratch / "photos-80x10", classes=80, images=10, size=(500, 375))
    work = scratch / "fit"
    shutil.rmtree(work, ignore_errors=True)
    photos = Path(shutil.copytree(source, work / "photos"))
    backbone = describe_backbone(Model(name=MODEL), for_training=False)
    open_backbone(backbone).check_weights(StoragePath(str(work)))  # so that no download is timed
    arguments = ["fit", photos, "-o", work / "model", "--workspace", work / "workspace", "--model", MODEL]
    arguments += ["--set", f"model.image_size={SIZE}", "--minutes", 0]
    with environment({"HF_HOME": HF_HOME, "XDG_CACHE_HOME": str(work / "user-cache")}):
        yield photos, lambda *more: run_module("orchestrator", *arguments, *more, scratch=work)


def cold_and_again(scratch: Path, collection: Path | None) -> None:
    """Time `fit` beside the plain script, which makes no estimate, no export and no report."""
    with _cold_fit(scratch, collection) as (photos, fit):
        plain = run_module("benchmarks.plain_probe", photos, SIZE, scratch=scratch).seconds
        cold = fit().seconds
        images = _add_images(photos)
        again = fit().seconds
    details = f"{images:,} images at {SIZE} pixels: fit {cold:.1f} s, the plain script {plain:.1f} s"
    report("fit from a cold cache, times faster than the plain script", plain / cold, 2.2, details)
    report(
        f"fit after {NEW_IMAGES} more images, over cold", again / cold, 0.3, f"{again:.1f} s", at_most=True
    )


def on_busy_cores(scratch: Path, collection: Path | None) -> None:
    """Count the CPU seconds of a cold `fit`: alone, and beside a process for each core that never rests."""
    with _cold_fit(scratch, collection) as (_, fit):
        quiet = fit().cpu_seconds
    rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(usable_cores())]
    try:
        with _cold_fit(scratch, collection) as (_, fit):
            busy = fit().cpu_seconds
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()
    details = f"{busy:.0f} CPU seconds against {quiet:.0f}"
    report("fit on busy cores, over its CPU time on quiet ones", busy / quiet, 1.3, details, at_most=True)


def with_and_without_related(scratch: Path, collection: Path | None) -> None:
    """Time a cold `fit` with and without the search for related images. They take turns, and the best times count."""
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for searches in (True, False) * ROUNDS:
        with _cold_fit(scratch, collection) as (_, fit):
            seconds[searches].append(fit("--set", f"collection.find_related={searches}".lower()).seconds)
    searching = min(seconds[True])
    plain = min(seconds[False])
    details = f"{searching:.1f} s against {plain:.1f} s"
    report(
        "fit that looks for related images, over one that does not",
        searching / plain,
        1.2,
        details,
        at_most=True,
    )


def _add_images(photos: Path) -> int:
    """Add mirrored copies of some images, and return how many there were before."""
    files = sorted(photos.glob("*/*"))
    for file in files[:: max(1, len(files) // NEW_IMAGES)][:NEW_IMAGES]:
        ImageOps.mirror(Image.open(file).convert("RGB")).save(file.with_name(f"new-{file.stem}.jpg"))
    return len(files)
