"""The methods on a frozen transformer, on a GPU: features, a probe and an adapter."""

import os
from pathlib import Path
from typing import Literal

import timm
import torch
from torch.utils.data import DataLoader
from torchvision import datasets

from benchmarks.measuring import report
from benchmarks.photos import write_photos
from benchmarks.throughput import SIZE, SPLIT, rate_of
from benchmarks.trials import make_trial
from search_spaces.config.settings import Dataset, Model, Settings
from search_spaces.config.training import Training
from trainables.data.trial_data import TrialData
from trainables.finetune.adapter import AdapterLoop
from trainables.inference.features import FeatureExtractor
from trainables.trial import run_trial
from trainables.worker import Worker

BACKBONE = "vit_base_patch16_224"
CLASSES = 16
IMAGES_PER_CLASS = 200


def on_gpu(scratch: Path, collection: Path | None) -> None:
    """Time ViT-B/16 at 224 pixels, from random weights."""
    if not torch.cuda.is_available():
        print("Features, a probe and an adapter on a GPU: not measured, for lack of one")
        return
    compare(scratch, Worker(threads=min(16, os.cpu_count() or 1)), BACKBONE, IMAGES_PER_CLASS)


def compare(scratch: Path, worker: Worker, backbone: str, each: int) -> None:
    """Report the three methods' rates."""
    images = write_photos(scratch / "gpu", CLASSES, each + 2, SIZE)
    count = CLASSES * each

    def trial_of(method: str, precision: Literal["auto", "fp32"] = "auto") -> TrialData:
        settings = Settings(
            method=method,
            dataset=Dataset(shape="uniform", classes=CLASSES, images=each),
            model=Model(name=backbone, weights="random"),
            training=Training(batch_size=128, precision=precision),
        )
        return TrialData(make_trial(scratch / "frozen-workspace", images, settings, SPLIT))

    probe = trial_of("probe")
    extractor = FeatureExtractor.of_backbone(probe.spec.model, probe.folder.cache)
    theirs = _plain_feature_rate(images, backbone, worker)
    ours = rate_of(lambda: extractor.extract(probe.images("train"), probe.images_root, worker), count)
    details = f"{ours:,.0f} against {theirs:,.0f} images a second; {backbone}, loading it included"
    report("Features, times the rate of a plain fp32 loop", ours / theirs, None, details)

    fitting = rate_of(lambda: run_trial(probe.folder, worker), count)
    report("A probe's time, as a share of its features'", ours / fitting, None, f"{count:,} images")

    mixed = _adapter_rate(trial_of("adapter"), worker)
    exact = _adapter_rate(trial_of("adapter", "fp32"), worker)
    details = f"{mixed:,.0f} against {exact:,.0f} images a second"
    report("An adapter in mixed precision, times its rate in fp32", mixed / exact, None, details)


def _plain_feature_rate(images: Path, backbone: str, worker: Worker) -> float:
    @torch.no_grad()
    def extract() -> None:
        model = timm.create_model(backbone, num_classes=0).to(worker.device).eval()
        folder.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        for inputs, _ in DataLoader(folder, 128, num_workers=worker.threads):
            model(inputs.to(worker.device)).cpu()

    folder = datasets.ImageFolder(images)
    return rate_of(extract, len(folder))


def _adapter_rate(data: TrialData, worker: Worker) -> float:
    loop = AdapterLoop(data, worker)
    micro_batches = loop.micro_batches(first_epoch=1)
    loop.train_epoch(1, micro_batches)
    return rate_of(lambda: loop.train_epoch(2, micro_batches), len(data.targets["train"]))
