"""How `fit`, `audit` and `select` grow with the number of images, whose features are made up and stored."""

import io
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measuring import report, run_module
from search_spaces.config.settings import Model
from search_spaces.hashing import digest
from search_spaces.templates.backbones import CPU_BACKBONE
from storage.cache.features import SHARD_FEATURES, FeatureStore
from storage.workspace.layout import Workspace
from trainables.backbones.libraries import describe_backbone

CLASSES = 500
WIDTH = 384
SIZES = (20_000, 200_000)
INATURALIST = (437_000, 8142)  # its images and classes in 2018
# The last layer alone, as `fit` has it for a large collection.
BACKBONE = ["--model", CPU_BACKBONE, "--set", "model.features=last"]


def _open_store(folder: Path) -> FeatureStore:
    backbone = describe_backbone(Model(name=CPU_BACKBONE, eval_crop="full"), for_training=False)
    return FeatureStore.of_backbone(Workspace.open(str(folder), create=True).cache, backbone)


def _write_with_features(folder: Path, labels: np.ndarray, store: FeatureStore, noise: float = 1) -> Path:
    """Write tiny images in a folder per class, and store made-up features for them, so that no network runs."""
    means = np.random.default_rng(0).normal(size=(labels.max() + 1, WIDTH))
    rng = np.random.default_rng(len(labels))
    for label in np.unique(labels):
        (folder / f"class_{label}").mkdir(parents=True)
    for start in range(0, len(labels), SHARD_FEATURES):
        own = labels[start : start + SHARD_FEATURES]
        digests = []
        for label in own:
            encoded = io.BytesIO()
            Image.fromarray(rng.integers(0, 256, (12, 16), np.uint8)).save(encoded, "BMP")
            digests.append(digest(encoded.getvalue()))
            (folder / f"class_{label}/{digests[-1]}.bmp").write_bytes(encoded.getvalue())
        store.add(digests, (means[own] + rng.normal(0, noise, (len(own), WIDTH))).astype(np.float32))
    return folder


def _long_tail(images: int, classes: int) -> np.ndarray:
    """Give each class two images, and share out the rest by a power law."""
    shares = np.arange(20, classes + 20) ** -0.8
    return np.arange(classes).repeat(2 + np.round((images - 2 * classes) * shares / shares.sum()).astype(int))


def _bytes_in(*folders: Path) -> int:
    return sum(file.stat().st_size for folder in folders for file in folder.rglob("*") if file.is_file())


def inaturalist(scratch: Path, collection: Path | None) -> None:
    """Fit a long tail of iNaturalist's size, and one with a tenth of its images in as many classes."""
    images, classes = INATURALIST
    for size in (images // 10, images):
        work = scratch / f"inaturalist-{size}"
        shutil.rmtree(work, ignore_errors=True)
        labels = _long_tail(size, classes)
        photos = _write_with_features(work / "photos", labels, _open_store(work / "workspace"), noise=3.5)
        before = _bytes_in(work / "workspace")
        arguments = [photos, "-o", work / "model", "--workspace", work / "workspace", "--minutes", 0]
        fitted = run_module("orchestrator", "fit", *arguments, "--model", CPU_BACKBONE, scratch=work)
        written = _bytes_in(work / "workspace", work / "model") - before
        name = f"fit of {len(labels):,} images in {classes:,} classes"
        details = f"{fitted.seconds:.0f} s, and {fitted.cpu_seconds:.0f} CPU seconds"
        report(f"{name}, GB of memory", fitted.memory / 1e9, 8, details, at_most=True)
        report(f"{name}, GB of new files", written / 1e9, 3, "in the workspace and the model", at_most=True)


def curation(scratch: Path, collection: Path | None) -> None:
    """Time `audit` and `select` on 20,000 and on 200,000 images. Each also opens every file once."""
    work = scratch / "curation"
    shutil.rmtree(work, ignore_errors=True)
    store = _open_store(work / "workspace")
    labelled, *piles = (
        _write_with_features(work / str(size), np.arange(size) % CLASSES, store)
        for size in (4 * CLASSES, *SIZES)
    )
    shared = ["--workspace", work / "workspace"]
    run_module("orchestrator", "fit", labelled, "-o", work / "model", *BACKBONE, *shared, scratch=work)
    for name, arguments in (("audit", BACKBONE), ("select", [work / "model", "-n", 100])):
        small, large = (
            run_module("orchestrator", name, *arguments, pile, "-o", work / name, *shared, scratch=work)
            for pile in piles
        )
        details = f"{large.seconds:.0f} s in {large.memory / 2**30:.1f} GiB, against {small.seconds:.0f} s"
        report(
            f"{name} of ten times the images, times the time",
            large.seconds / small.seconds,
            15,
            details,
            at_most=True,
        )
