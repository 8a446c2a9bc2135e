"""Running a network over evaluation crops, each image exactly once."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from search_spaces.trials import Network
from storage.views import Viewed
from trainables.augment import Colour
from trainables.inputs import load_crops
from trainables.models import last_layer, main_output, watching_features
from trainables.worker import Worker


@torch.no_grad()
def _outputs(
    model: nn.Module, network: Network, crops: Viewed, rows: np.ndarray, worker: Worker
) -> Iterator[torch.Tensor]:
    colour = Colour(network.mean, network.std).to(worker.device)
    model.eval()
    for pixels in load_crops(crops, rows, network.image_size, worker):
        yield main_output(model(colour(pixels.to(worker.device))))


def score(model: nn.Module, network: Network, crops: Viewed, classes: int, worker: Worker) -> np.ndarray:
    """Score all the crops. Each worker fills its own rows, and the sum is the whole."""
    scores = torch.zeros(len(crops), classes)
    rows = np.arange(worker.rank, len(crops), worker.world_size)
    if len(rows):
        scores[rows] = torch.cat(list(_outputs(model, network, crops, rows, worker))).cpu()
    return worker.total(scores).cpu().numpy() if len(crops) else scores.numpy()


def extract_features(model: nn.Module, network: Network, crops: Viewed, worker: Worker) -> np.ndarray:
    """Return the pooled activations before the last layer."""
    features, done = np.empty((len(crops), last_layer(model)[0].shape[1]), np.float32), 0
    with watching_features(model) as seen:
        for _ in _outputs(model, network, crops, np.arange(len(crops)), worker):
            batch = seen.pop().cpu().numpy()
            features[done : done + len(batch)] = batch
            done += len(batch)
    return features
