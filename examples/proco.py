"""The logit-adjusted loss, plus ProCo's contrast with each class's distribution of features (Du et al. 2024).

A class is a von Mises-Fisher distribution on the unit sphere, estimated from this epoch's features and the last one's.
"""

import torch
from torch import nn
from torch.nn import functional

DIMENSIONS = 128
LARGEST_CONCENTRATION = 1e5


def log_normaliser(squared_concentration):
    """Give log I(k) - v log k, but for a constant. At this order v, Debye's first term for Bessel's I is enough."""
    order = DIMENSIONS / 2 - 1
    root = (order**2 + squared_concentration).sqrt()
    return root - order * (order + root).log() - root.log() / 2


class ProCo(nn.Module):
    def __init__(self, counts, width, views=2, weight=1.0, temperature=0.1):
        super().__init__()
        self.views = views
        self.weight = weight
        self.temperature = temperature
        self.projection = nn.Sequential(
            nn.Linear(width, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, DIMENSIONS)
        )
        self.register_buffer("log_prior", (counts / counts.sum()).log())
        # The last epoch's and this one's. The final column counts the features.
        self.register_buffer("sums", torch.zeros(2, len(counts), DIMENSIONS + 1, dtype=torch.float64))
        self.epoch = 1

    def loss(self, scores, targets, features, epoch):
        points = functional.normalize(self.projection(features), dim=1).double()
        contrast_scores = self._expected_likeness(points, self._class_means(points.detach(), targets, epoch))
        adjusted = functional.cross_entropy(scores + self.log_prior, targets)
        contrast = functional.cross_entropy(contrast_scores.float() + self.log_prior, targets)
        return {"loss": adjusted + self.weight * contrast, "adjusted": adjusted, "contrast": contrast}

    def _class_means(self, points, targets, epoch):
        if epoch != self.epoch:
            self.sums = torch.stack([self.sums[1], torch.zeros_like(self.sums[1])])
            self.epoch = epoch
        self.sums[1].index_add_(0, targets, functional.pad(points, (0, 1), value=1))
        total = self.sums.sum(dim=0)
        return total[:, :-1] / total[:, -1:].clamp(min=1)

    def _expected_likeness(self, points, means):
        """Give log E[exp(point · other / temperature)], for another feature of each class."""
        length = means.norm(dim=1)
        concentration = length * (DIMENSIONS - length**2) / (1 - length**2).clamp(min=1e-12)
        concentration = concentration.clamp(max=LARGEST_CONCENTRATION)
        along = points @ functional.normalize(means, dim=1).T
        squared = concentration**2 + 2 * concentration * along / self.temperature + self.temperature**-2
        return log_normaliser(squared) - log_normaliser(concentration**2)
