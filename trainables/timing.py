"""Timing a few steps of a network on blank images, to tell how long a trial will take on this machine."""

import time
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from search_spaces.trials import TrialSpec
from storage.fs.paths import StoragePath
from trainables.backbones.classifier import main_scores, move_to
from trainables.backbones.libraries import open_backbone
from trainables.finetune.optimizer import build_optimizer
from trainables.precision import autocast, infer
from trainables.worker import Worker

# Batches grow until a step takes this long, so a large network on a CPU is timed on a few images.
LONG_STEP_SECONDS = 0.5
FEWEST_IMAGES = 2


class StepTimer:
    """Gives seconds for each image. The weights are random, since their values make no difference."""

    def __init__(self, spec: TrialSpec, worker: Worker) -> None:
        self._spec = spec
        self._worker = worker
        began = time.monotonic()
        blank = replace(spec.model, weights="random", weights_file=None)
        self._network = move_to(open_backbone(blank).build(2, 0, StoragePath("")), worker.device)
        self.building_seconds = time.monotonic() - began
        self._dtype = worker.mixed_dtype(self._network, spec.training.precision)

    def inference(self) -> float:
        self._network.eval()
        return self._time(lambda pixels: infer(self._network, pixels, self._dtype).cpu(), most_images=32)

    def training(self) -> float:
        network = self._network.train()
        if self._spec.method_info.freezes_backbone:
            network.requires_grad_(False)
        optimizer = build_optimizer([{"params": list(network.parameters())}], self._spec.training)

        def step(pixels: torch.Tensor) -> None:
            # Inside a frozen network, gradients still flow back to the first block's adapter.
            pixels.requires_grad_(self._spec.method_info.freezes_backbone)
            with autocast(pixels.device, self._dtype):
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
