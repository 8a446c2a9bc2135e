"""Scoring a trial's validation or test images, each exactly once, with any number of workers."""

import numpy as np
import torch
from torch import nn

from search_spaces.trials import TrialSpec
from storage.cache.images import CachedImages
from trainables.data.augment import ColourTransform
from trainables.data.crops import load_crops
from trainables.precision import infer
from trainables.worker import Worker


def score_crops(
    network: nn.Module, spec: TrialSpec, crops: CachedImages, classes: int, worker: Worker
) -> np.ndarray:
    """Score all the crops. Each worker fills its own rows, and the sum over the workers is the whole."""
    scores = torch.zeros(len(crops), classes)
    if not len(crops):
        return scores.numpy()
    normalise = ColourTransform(spec.model.mean, spec.model.std).to(worker.device)
    dtype = worker.shared_dtype(network, spec.training.precision)
    network.eval()
    own_rows = np.arange(worker.rank, len(crops), worker.world_size)
    batches = [
        infer(network, normalise(pixels), dtype)
        for pixels in load_crops(crops, own_rows, spec.model.image_size, worker)
    ]
    if batches:
        scores[own_rows] = torch.cat(batches).cpu()
    return worker.all_reduce(scores).cpu().numpy()
