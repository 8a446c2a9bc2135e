"""The remedies' formulas. Each gives a new classifier, so none retrains the backbone."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from storage.progress import heartbeat
from trainables.backbones.classifier import LinearClassifier

BLOCK_IMAGES = 16384


def logit_adjust(classifier: LinearClassifier, frequencies: Tensor, tau: float) -> LinearClassifier:
    """Predict from z − τ·log π (Menon et al. 2021)."""
    return LinearClassifier(classifier.weight, classifier.bias - tau * frequencies.log())


def tau_norm(classifier: LinearClassifier, tau: float) -> LinearClassifier:
    """Divide each class's weights by ‖w‖^τ, and drop the bias (Kang et al. 2020)."""
    norms = classifier.weight.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return LinearClassifier(classifier.weight / norms**tau, torch.zeros_like(classifier.bias))


def nearest_class_mean(features: Tensor, targets: Tensor, classes: int) -> LinearClassifier:
    """Score by (x − μ)·m, with m the unit-length class mean of centred, normalised features (Kang et al.)."""
    centre = features.mean(dim=0)
    sums = features.new_zeros(classes, features.shape[1])
    for rows, labels in zip(features.split(BLOCK_IMAGES), targets.split(BLOCK_IMAGES), strict=True):
        sums.index_add_(0, labels, functional.normalize(rows - centre, dim=1))
    means = functional.normalize(sums, dim=1)
    return LinearClassifier(means, -means @ centre)


def retrain_classifier(
    features: Tensor, targets: Tensor, classes: int, decays: Sequence[float]
) -> Iterator[LinearClassifier]:
    """Fit a new classifier under uniform sampling, for each weight decay in turn (Kang et al.'s cRT)."""
    centre = features.mean(dim=0)
    # Dividing by the features' spread makes a decay mean the same for any backbone.
    spread = features.var(dim=0).sum().sqrt().clamp(min=1e-12)
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)

    def current_classifier() -> LinearClassifier:
        return LinearClassifier(weight / spread, bias - weight @ centre / spread)

    for decay in decays:
        yield _fit_uniformly(current_classifier, [weight, bias], decay, features, targets)


def scale_classes(
    classifier: LinearClassifier, features: Tensor, targets: Tensor, decays: Sequence[float]
) -> Iterator[LinearClassifier]:
    """Learn one scale per class under uniform sampling, for each pull toward 1 (Kang et al.'s LWS)."""
    log_scales = torch.zeros_like(classifier.bias, requires_grad=True)

    def current_classifier() -> LinearClassifier:
        return LinearClassifier(
            classifier.weight * log_scales.exp()[:, None], classifier.bias * log_scales.exp()
        )

    for decay in decays:
        yield _fit_uniformly(current_classifier, [log_scales], decay, features, targets)


def _fit_uniformly(
    current_classifier: Callable[[], LinearClassifier],
    parameters: list[Tensor],
    decay: float,
    features: Tensor,
    targets: Tensor,
) -> LinearClassifier:
    """Minimise the cross-entropy that uniform sampling has on average, with decay on the first parameter."""
    counts = torch.bincount(targets)
    image_weights = 1 / (len(counts) * counts[targets])
    blocks = list(
        zip(
            features.split(BLOCK_IMAGES),
            targets.split(BLOCK_IMAGES),
            image_weights.split(BLOCK_IMAGES),
            strict=True,
        )
    )
    optimizer = torch.optim.LBFGS(parameters, max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        total = decay / 2 * parameters[0].square().sum()
        total.backward()
        for rows, labels, weights in blocks:
            heartbeat()
            scores = current_classifier().scores(rows)
            loss = functional.cross_entropy(scores, labels, reduction="none") @ weights
            loss.backward()
            total = total.detach() + loss.detach()
        return total

    optimizer.step(closure)
    weight, bias = current_classifier()
    return LinearClassifier(weight.detach().clone(), bias.detach().clone())
