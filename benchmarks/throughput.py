"""Training images a second on a CPU, against a batch in memory."""

import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from benchmarks.measuring import report
from benchmarks.photos import write_photos
from benchmarks.trials import make_trial
from search_spaces.config.settings import Dataset, Model, Settings
from search_spaces.config.study import Split
from search_spaces.config.training import Training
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
