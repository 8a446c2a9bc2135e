"""Training images a second: on a CPU against a batch in memory, and on a GPU against torchvision's loop."""

import itertools
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

from benchmarks.measuring import report
from benchmarks.photos import write_photos
from benchmarks.trials import make_trial
from search_spaces.config.settings import Dataset, Model, Settings
from search_spaces.config.study import Split
from search_spaces.config.training import Training
from trainables.data.micro_batches import MicroBatch
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.worker import Worker

SIZE = (1024, 768)
BATCH = 32
SPLIT = Split(test=1, val=1)


def rate_of(work: Callable[[], object], images: int) -> float:
    """Time some work, and return its images a second."""
    synchronise = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronise()
    began = time.perf_counter()
    work()
    synchronise()
    return images / (time.perf_counter() - began)


def on_cpu(scratch: Path, collection: Path | None) -> None:
    """Alternate epochs of the real loop with steps of the same model on a ready batch."""
    images = write_photos(scratch / "medium", 2, 34, SIZE)
    worker = Worker(torch.device("cpu"))
    dataset = Dataset(shape="uniform", classes=2, images=BATCH)
    model = Model(name="resnet18", weights="random")
    # The steps in memory are in fp32, so the loop must not use bf16 either.
    settings = Settings(dataset=dataset, model=model, training=Training(precision="fp32"))
    loop = TrainingLoop(TrialData(make_trial(scratch / "throughput", images, settings, SPLIT)), worker)
    micro_batches = loop.micro_batches(first_epoch=1)
    epochs = itertools.count(1)
    batch = torch.randn(BATCH, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    targets = torch.arange(BATCH) % 2

    def from_jpegs() -> None:
        loop.train_epoch(next(epochs), micro_batches)

    def in_memory() -> None:
        for _ in range(2):
            nn.functional.cross_entropy(loop.network(batch), targets).backward()
            loop.stepper.optimizer.step()
            loop.stepper.optimizer.zero_grad()

    rates = [(rate_of(from_jpegs, 2 * BATCH), rate_of(in_memory, 2 * BATCH)) for _ in range(6)]
    ours, ceiling = (statistics.median(series) for series in zip(*rates[1:], strict=True))
    details = f"{ours:.1f} against {ceiling:.1f} images a second; 224 pixels, {worker.threads} threads, medians of 5"
    report(
        "ResNet-18 from 1,024-pixel JPEGs, as a share of its rate on a batch in memory",
        ours / ceiling,
        0.9,
        details,
    )


def _torchvision_rate(images: Path, classes: int, steps: int) -> float:
    """Time the fp32 loop of torchvision's fine-tuning guide, with a loader worker for each core."""
    crop = transforms.RandomResizedCrop(299, (0.1, 1.0), (0.7, 1.33))
    colour = transforms.ColorJitter(brightness=0.125, saturation=0.5)
    chain = [
        crop,
        transforms.RandomHorizontalFlip(),
        colour,
        transforms.ToTensor(),
        transforms.Normalize([0.5] * 3, [0.5] * 3),
    ]
    folder = datasets.ImageFolder(images, transforms.Compose(chain))
    sampler = torch.utils.data.RandomSampler(folder, replacement=True, num_samples=BATCH * 3 * steps)
    batches = iter(
        DataLoader(folder, BATCH, sampler=sampler, num_workers=os.cpu_count() or 1, pin_memory=True)
    )
    model = models.inception_v3(num_classes=classes, init_weights=False).cuda().train()
    optimizer = torch.optim.SGD(model.parameters(), 0.0045, momentum=0.9, weight_decay=4e-5)

    def train() -> None:
        for inputs, labels in itertools.islice(batches, steps):
            labels = labels.cuda(non_blocking=True)
            main, auxiliary = model(inputs.cuda(non_blocking=True))
            optimizer.zero_grad()
            auxiliary_loss = nn.functional.cross_entropy(auxiliary, labels)
            loss = nn.functional.cross_entropy(main, labels) + 0.4 * auxiliary_loss
            loss.backward()
            optimizer.step()

    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
        train()
        return rate_of(train, BATCH * steps)


def on_gpu(scratch: Path, collection: Path | None) -> None:
    """Time Inception-v3 at 299 pixels and batch 32, from random weights."""
    if not torch.cuda.is_available():
        print("Inception-v3 on a GPU: not measured, for lack of one")
        return
    classes = 16
    each = 200
    images = write_photos(scratch / "gpu", classes, each + 2, SIZE)
    worker = Worker(threads=min(16, os.cpu_count() or 1))
    theirs = _torchvision_rate(images, classes, steps=150)
    settings = Settings(
        dataset=Dataset(shape="uniform", classes=classes, images=each), model=Model(weights="random")
    )

    def rates(training: Training, graphs: bool) -> tuple[float, float, float]:
        folder = make_trial(scratch / "gpu-workspace", images, replace(settings, training=training), SPLIT)
        loop = TrainingLoop(TrialData(folder), replace(worker, cuda_graphs=graphs))
        micro_batches = loop.micro_batches(first_epoch=1)
        losses = [loop.train_epoch(1, micro_batches)]

        def four_epochs() -> None:
            losses.extend(loop.train_epoch(epoch, micro_batches) for epoch in range(2, 6))

        with_input = rate_of(four_epochs, 4 * classes * each)
        pixels, jitter, targets, order = next(micro_batches)
        micro_batches = iter([])  # ends the loader processes
        on_the_gpu = itertools.repeat(MicroBatch(pixels.cuda(), jitter.cuda(), targets.cuda(), order))
        without_input = rate_of(lambda: loop.train_epoch(6, on_the_gpu), classes * each)
        return with_input, without_input, losses[-1]

    where = f"{torch.cuda.get_device_name()}, {worker.threads} cores"
    for name, training, graphs in (
        ("as by default", Training(), False),
        ("with --cuda-graphs", Training(), True),
        ("with --cuda-graphs in fp32", Training(precision="fp32"), True),
    ):
        ours, ceiling, loss = rates(training, graphs)
        details = f"{ours:,.0f} against {theirs:,.0f} images a second; {where}; loss {loss:.2f} in epoch 5"
        report(f"Inception-v3 {name}, times the rate of torchvision's fp32 loop", ours / theirs, 2, details)
        report(
            "  as a share of its rate with no input", ours / ceiling, 0.85, f"{ceiling:,.0f} with no input"
        )
