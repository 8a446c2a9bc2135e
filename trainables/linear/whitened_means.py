"""Whitened class means: a classifier in closed form, in which common classes lend their covariance to rare ones."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from storage.progress import heartbeat
from trainables.backbones.classifier import LinearClassifier

# Keeps the arithmetic finite where no class has two different images.
LEAST_VARIANCE = 1e-8


def class_means(features: Tensor, targets: Tensor, classes: int) -> Tensor:
    """Average each class's rows."""
    sums = features.new_zeros(classes, features.shape[1]).index_add_(0, targets, features)
    return sums / torch.bincount(targets, minlength=classes).clamp(min=1)[:, None]


def whitened_means(
    features: Tensor, targets: Tensor, classes: int, shrinkages: Sequence[float]
) -> list[LinearClassifier]:
    """Score by the cosine to each class's mean, after whitening by the shrunk covariance within classes.

    A whitened image's own length is the same for all classes, so leaving it out changes no prediction, and makes
    the classifier linear.
    """
    means = class_means(features, targets, classes)
    residuals = features - means[targets]
    # Relative to the mean variance, so that scores have about the size of cosines.
    residuals /= (len(features) * residuals.square().mean().clamp(min=LEAST_VARIANCE)).sqrt()
    classifiers = []
    for directions in _solve_shrunk(residuals, means, shrinkages):
        whitened_lengths = (directions * means).sum(dim=1, keepdim=True).clamp(min=LEAST_VARIANCE).sqrt()
        classifiers.append(
            LinearClassifier((directions / whitened_lengths).float(), means.new_zeros(classes))
        )
    return classifiers


def _solve_shrunk(residuals: Tensor, means: Tensor, shrinkages: Sequence[float]) -> Iterator[Tensor]:
    """Multiply the means by the inverse of (1 − s) RᵀR + s I. With few rows, Woodbury's identity makes that cheaper."""
    is_wide = len(residuals) < residuals.shape[1]
    products = (residuals @ residuals.T if is_wide else residuals.T @ residuals).double()
    wanted = (residuals @ means.T if is_wide else means.T).double()
    for shrinkage in shrinkages:
        heartbeat()
        shrunk = (1 - shrinkage) * products
        shrunk.diagonal().add_(shrinkage)
        solved = torch.cholesky_solve(wanted, torch.linalg.cholesky(shrunk)).T
        yield (means - (1 - shrinkage) * solved.float() @ residuals) / shrinkage if is_wide else solved


def allow_for_noise(classifier: LinearClassifier, counts: Tensor, noise: float) -> LinearClassifier:
    """Raise the scores of rare classes, whose means are noisy and so lie at a wider angle to new images.

    `noise` is the ratio of one image's variance about its class's true mean to that mean's squared length.
    """
    return LinearClassifier(classifier.weight * (1 + noise / counts).sqrt()[:, None], classifier.bias)
