"""The memory that a trial needs to load its features, against their size."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import torch

from benchmarks.measuring import report, run_module
from search_spaces.config.settings import Model
from search_spaces.trials import TrialSpec
from storage.cache.features import SHARD_FEATURES, FeatureStore
from storage.fs.paths import StoragePath
from storage.workspace.layout import Workspace
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.libraries import describe_backbone
from trainables.data.trial_data import TrialData
from trainables.inference.features import FeatureExtractor
from trainables.worker import Worker

WIDTH = 2048  # Inception-v3's


def write_trial(workspace: Path, images: int) -> TrialFolder:
    """Write an SVM trial of 100 classes, whose features are made up and stored."""
    layout = Workspace.open(str(workspace), create=True)
    backbone = describe_backbone(Model(weights="random"), for_training=False)
    digests = [f"{number:032x}" for number in range(images)]
    store = FeatureStore.of_backbone(layout.cache, backbone)
    rng = np.random.default_rng(0)
    for start in range(0, images, SHARD_FEATURES):
        own = digests[start : start + SHARD_FEATURES]
        store.add(own, rng.random((len(own), WIDTH), np.float32))
    parts = rng.choice(["train", "val", "test"], images, p=[0.96, 0.01, 0.03])
    labels = (np.arange(images) % 100).astype(str)
    table = pd.DataFrame({"image": digests, "label": labels, "group": "", "split": parts, "digest": digests})
    spec = TrialSpec(id="svm", method="svm", seed=0, model=backbone)
    folder = layout.trial(spec.id)
    folder.write_inputs(replace(spec, images_root=str(workspace)), table)
    return folder


def peak_over_size(scratch: Path, images: int) -> float:
    """Load the features in a new process, and give the growth of its peak memory over their size."""
    folder = write_trial(scratch / f"features-{images}", images)
    try:
        return float(run_module(__name__, folder.path, scratch=scratch).output)
    finally:
        folder.cache.remove()


def loading(scratch: Path, collection: Path | None) -> None:
    """Load a tenth of the features of the paper's largest SVM, and then all."""
    for images in (100_000, 1_000_000):
        details = f"{images:,} × {WIDTH:,}, which is {4 * images * WIDTH / 1e9:.1f} GB"
        ratio = peak_over_size(scratch, images)
        report("Loading features, peak memory over their size", ratio, 1.3, details, at_most=True)


if __name__ == "__main__":
    data = TrialData(TrialFolder(StoragePath(sys.argv[1])))
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # so that the peak counts from here
    extractor = FeatureExtractor.of_backbone(data.spec.model, data.folder.cache)
    features = extractor.load_parts(data, Worker(torch.device("cpu")))
    peak = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    print((peak - before) / sum(part.nbytes for part in features.values()))
