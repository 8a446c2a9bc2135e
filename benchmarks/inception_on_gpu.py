"""Inception-v3's default recipe on a GPU, against a stock mixed-precision loop with the same recipe."""

import itertools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from benchmarks.measuring import report
from benchmarks.photos import write_photos
from benchmarks.throughput import BATCH, SIZE, SPLIT, rate_of
from benchmarks.trials import default_inception, make_trial
from search_spaces.config.settings import Dataset, Settings
from trainables.data.micro_batches import MicroBatch
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.worker import Worker

CLASSES = 16
TIMED_EPOCHS = 2


def against_stock_loop(scratch: Path, collection: Path | None) -> None:
    """Time 299 pixels at batch 32."""
    if not torch.cuda.is_available():
        print("Inception-v3 on a GPU: not measured, for lack of one")
        return
    compare(scratch, Worker(threads=min(16, os.cpu_count() or 1)), each=200, image_size=299)


def compare(scratch: Path, worker: Worker, each: int, image_size: int) -> None:
    """Report the rate with and without CUDA graphs, and how much of it the input pipeline costs."""
    images = write_photos(scratch / "gpu", CLASSES, each + 2, SIZE)
    settings = default_inception(scratch, image_size)
    settings = replace(settings, dataset=Dataset(shape="uniform", classes=CLASSES, images=each))
    folder = make_trial(scratch / "gpu-workspace", images, settings, SPLIT)
    theirs = _stock_rate(images, settings, worker, steps=max(1, CLASSES * each // BATCH))
    for name, graphs in (("as by default", False), ("with --cuda-graphs", True)):
        folder.resume.remove()
        loop = TrainingLoop(TrialData(folder), replace(worker, cuda_graphs=graphs))
        ours, ceiling, loss = _our_rates(loop, CLASSES * each)
        details = (
            f"{ours:,.0f} against {theirs:,.0f} images a second; {len(loop.stepper.frozen_layers)} frozen "
            f"batch norms, clipping at {settings.training.clip_norm}; loss {loss:.2f}"
        )
        report(f"Inception-v3 {name}, times the rate of a stock loop", ours / theirs, 2, details)
        report(
            "  as a share of its rate with no input", ours / ceiling, 0.85, f"{ceiling:,.0f} with no input"
        )


def _our_rates(loop: TrainingLoop, images: int) -> tuple[float, float, float]:
    micro_batches = loop.micro_batches(first_epoch=1)
    losses = [loop.train_epoch(1, micro_batches)]
    epochs = range(2, 2 + TIMED_EPOCHS)
    with_input = rate_of(
        lambda: losses.extend(loop.train_epoch(epoch, micro_batches) for epoch in epochs),
        TIMED_EPOCHS * images,
    )
    pixels, jitter, targets, order = next(micro_batches)
    micro_batches = iter([])  # ends the loader processes
    device = loop.worker.device
    ready = itertools.repeat(MicroBatch(pixels.to(device), jitter.to(device), targets.to(device), order))
    return with_input, rate_of(lambda: loop.train_epoch(epochs.stop, ready), images), losses[-1]


def _stock_rate(images: Path, settings: Settings, worker: Worker, steps: int) -> float:
    """Time bf16, channels-last and a fused optimizer, with a loader process for each core."""
    training, device = settings.training, worker.device
    chain = [
        transforms.RandomResizedCrop(
            settings.model.image_size, training.augment.area, training.augment.aspect
        ),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(brightness=0.125, saturation=0.5),
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.5] * 3),
    ]
    folder = datasets.ImageFolder(images, transforms.Compose(chain))
    sampler = torch.utils.data.RandomSampler(folder, replacement=True, num_samples=BATCH * 3 * steps)
    batches = iter(DataLoader(folder, BATCH, sampler=sampler, num_workers=worker.threads, pin_memory=True))
    model: Any = timm.create_model("inception_v3", checkpoint_path=settings.model.weights)
    model.reset_classifier(CLASSES)
    model.to(device, memory_format=torch.channels_last).eval()  # which freezes batch norm
    optimizer = torch.optim.SGD(model.parameters(), training.lr, momentum=0.9, weight_decay=4e-5, fused=True)

    def train() -> None:
        for inputs, labels in itertools.islice(batches, steps):
            inputs = inputs.to(device, non_blocking=True, memory_format=torch.channels_last)
            with torch.autocast(device.type, torch.bfloat16):
                loss = nn.functional.cross_entropy(model(inputs), labels.to(device, non_blocking=True))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), training.clip_norm or torch.inf)
            optimizer.step()
            optimizer.zero_grad()

    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
        train()
        return rate_of(train, BATCH * steps)
