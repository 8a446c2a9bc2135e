"""How `audit` and `select` grow with the number of stored features."""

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


def _write_with_features(folder: Path, images: int, store: FeatureStore) -> Path:
    """Write tiny images in a folder per class, and store made-up features for them, so that no network runs."""
    means = np.random.default_rng(0).normal(size=(CLASSES, WIDTH))
    rng = np.random.default_rng(images)
    for start in range(0, images, SHARD_FEATURES):
        numbers = np.arange(start, min(images, start + SHARD_FEATURES))
        digests = []
        for number in numbers:
            encoded = io.BytesIO()
            Image.fromarray(rng.integers(0, 256, (12, 16), np.uint8)).save(encoded, "BMP")
            file = folder / f"class_{number % CLASSES}/{number}.bmp"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(encoded.getvalue())
            digests.append(digest(encoded.getvalue()))
        store.add(
            digests, (means[numbers % CLASSES] + rng.normal(size=(len(numbers), WIDTH))).astype(np.float32)
        )
    return folder


def growth(scratch: Path, collection: Path | None) -> None:
    """Time both commands on 20,000 and on 200,000 images. Each also opens every file once."""
    work = scratch / "curation"
    shutil.rmtree(work, ignore_errors=True)
    workspace = Workspace.open(str(work / "workspace"), create=True)
    store = FeatureStore.of_backbone(
        workspace.cache, describe_backbone(Model(name=CPU_BACKBONE), for_training=False)
    )
    labelled = _write_with_features(work / "labelled", 4 * CLASSES, store)
    shared = ["--workspace", workspace.path.url]
    run_module(
        "orchestrator", "fit", labelled, "-o", work / "model", "--model", CPU_BACKBONE, *shared, scratch=work
    )
    piles = [_write_with_features(work / str(size), size, store) for size in SIZES]
    for name, arguments in (("audit", ["--model", CPU_BACKBONE]), ("select", [work / "model", "-n", 100])):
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
