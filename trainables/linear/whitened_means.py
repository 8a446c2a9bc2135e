"""Whitened class means: a classifier in closed form, in which common classes lend their covariance to rare ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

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
    covariance = (residuals.T @ residuals).double() / len(features)
    mean_variance = covariance.diagonal().mean().clamp(min=LEAST_VARIANCE)
    identity = torch.eye(len(covariance)).to(covariance)
    classifiers = []
    for shrinkage in shrinkages:
        # Relative to the mean variance, so that scores have about the size of cosines.
        shrunk = (1 - shrinkage) * covariance / mean_variance + shrinkage * identity
        directions = torch.cholesky_solve(means.double().T, torch.linalg.cholesky(shrunk)).T
        whitened_lengths = (directions * means).sum(dim=1, keepdim=True).clamp(min=LEAST_VARIANCE).sqrt()
        classifiers.append(
            LinearClassifier((directions / whitened_lengths).float(), means.new_zeros(classes))
        )
    return classifiers
