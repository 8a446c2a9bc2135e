"""Running a network over evaluation crops, each image exactly once."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from search_spaces.trials import BackboneSpec
from storage.cache.images import CachedImages
from trainables.backbones.timm_backbone import last_layer, main_output, watching_features
from trainables.data.augment import ColourTransform
from trainables.data.micro_batches import load_crops
from trainables.worker import Worker


@torch.no_grad()
def _outputs(
    model: nn.Module, network: BackboneSpec, crops: CachedImages, rows: np.ndarray, worker: Worker
) -> Iterator[torch.Tensor]:
    colour = ColourTransform(network.mean, network.std).to(worker.device)
    model.eval()
    for pixels in load_crops(crops, rows, network.image_size, worker):
        yield main_output(model(colour(pixels.to(worker.device))))


def score(
    model: nn.Module, network: BackboneSpec, crops: CachedImages, classes: int, worker: Worker
) -> np.ndarray:
    """Score all the crops. Each worker fills its own rows, and the sum is the whole."""
    scores = torch.zeros(len(crops), classes)
    rows = np.arange(worker.rank, len(crops), worker.world_size)
    if len(rows):
        scores[rows] = torch.cat(list(_outputs(model, network, crops, rows, worker))).cpu()
    return worker.total(scores).cpu().numpy() if len(crops) else scores.numpy()


def extract_features(
    model: nn.Module, network: BackboneSpec, crops: CachedImages, worker: Worker
) -> np.ndarray:
    """Return the pooled activations before the last layer."""
    features, done = np.empty((len(crops), last_layer(model)[0].shape[1]), np.float32), 0
    with watching_features(model) as seen:
        for _ in _outputs(model, network, crops, np.arange(len(crops)), worker):
            batch = seen.pop().cpu().numpy()
            features[done : done + len(batch)] = batch
            done += len(batch)
    return features
