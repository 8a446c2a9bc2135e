"""How fast a network and its input pipeline are, to tell how long a trial will take."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from search_spaces.trials import TrialSpec
from storage.cache.images import Resized
from storage.fs.paths import StoragePath
from storage.runtime import decode
from trainables.backbones.classifier import main_scores, move_to
from trainables.backbones.libraries import open_backbone
from trainables.data.augment import random_crop
from trainables.data.micro_batches import images_that_stay_decoded, room_for_images
from trainables.finetune.folding import folded_batch_norm
from trainables.finetune.networks import layers_with_statistics
from trainables.finetune.optimizer import build_optimizer
from trainables.precision import Inference, training_precision
from trainables.worker import Worker

# Batches grow until a step takes this long, so a large network on a CPU is timed on a few images.
LONG_STEP_SECONDS = 0.5
FEWEST_IMAGES = 2
# What a GPU such as an A10G or an L4 is assumed to keep up in mixed precision. None of these was measured.
GPU_FLOPS = 20e12
GPU_SECONDS_PER_MICRO_BATCH = 0.03  # launching the kernels takes this long, however small the network
GPU_BUILDING_SECONDS = 3.0
PASSES_OF_A_STEP = 3  # the backward pass costs twice the forward one


class Speeds(NamedTuple):
    """The seconds that a network takes for an image, and to be built."""

    inference: float
    training: float
    building: float


def timed_speeds(spec: TrialSpec, worker: Worker) -> Speeds:
    """Time a trial's network on this worker."""
    worker.set_threads()
    timer = StepTimer(spec, worker)
    return Speeds(
        timer.inference(),
        timer.training() if spec.method_info.trains_on_images else 0,
        timer.building_seconds,
    )


def counted_speeds(spec: TrialSpec) -> Speeds:
    """Count a network's arithmetic, and assume a GPU's speed at it."""
    size = spec.model.image_size
    network = open_backbone(spec.model).meta_model().eval()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network(torch.zeros(1, 3, size, size, device=next(network.parameters()).device))
    forward = counter.get_total_flops() / GPU_FLOPS
    training = max(PASSES_OF_A_STEP * forward, GPU_SECONDS_PER_MICRO_BATCH / (spec.training.piece_size or 1))
    return Speeds(forward, training, GPU_BUILDING_SECONDS)


class StepTimer:
    """Gives seconds for each image. The weights are random, since their values make no difference."""

    def __init__(self, spec: TrialSpec, worker: Worker) -> None:
        self._spec = spec
        self._worker = worker
        began = time.monotonic()
        blank = replace(spec.model, weights="random", weights_file=None, views="one")
        self._network = move_to(open_backbone(blank).build(2, 0, StoragePath("")), worker.device)
        self.building_seconds = time.monotonic() - began
        self._dtype = worker.mixed_dtype(self._network, spec.training.precision)

    def inference(self) -> float:
        infer = Inference(self._network, self._dtype)
        return self._time(lambda pixels: infer(pixels).cpu(), most_images=32)

    def training(self) -> float:
        network = self._network.train()
        if self._spec.method_info.freezes_backbone:
            network.requires_grad_(False)
        if self._spec.training.batch_norm == "frozen":
            for layer in layers_with_statistics(network):
                layer.eval()
        optimizer = build_optimizer([{"params": list(network.parameters())}], self._spec.training)

        def step(pixels: torch.Tensor) -> None:
            # Inside a frozen network, gradients still flow back to the first block's adapter.
            pixels.requires_grad_(self._spec.method_info.freezes_backbone)
            with folded_batch_norm(network, pixels.device), training_precision(pixels, self._dtype):
                loss = nn.functional.softplus(main_scores(network(pixels))).float().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()

        return self._time(step, most_images=self._spec.training.piece_size or FEWEST_IMAGES)

    def _time(self, step: Callable[[torch.Tensor], object], most_images: int) -> float:
        size = self._spec.model.image_size
        images = FEWEST_IMAGES
        while True:
            pixels = torch.randn(images, 3, size, size, device=self._worker.device)
            step(pixels)  # the first step at each size only warms up
            began = time.monotonic()
            step(pixels)
            seconds = time.monotonic() - began
            if seconds > LONG_STEP_SECONDS or images >= most_images:
                return seconds / images
            images = min(4 * images, most_images)


def seconds_per_crop(spec: TrialSpec, originals: Sequence[bytes], images: int, worker: Worker) -> float:
    """Time the making of training crops on one core, with the decoding of those images that cannot stay decoded."""
    form = Resized.of(spec.model)
    stored = [form.make(original) for original in originals]
    began = time.thread_time()
    decoded = [decode(data) for data in stored]
    decoding = time.thread_time() - began
    for image in decoded:
        random_crop(image, spec.model.image_size, spec.training.augment, random.Random(0))
    share_kept = min(1, images_that_stay_decoded(form, room_for_images(worker)) / images)
    return (time.thread_time() - began - share_kept * decoding) / len(stored)
