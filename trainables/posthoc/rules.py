"""The remedies' formulas. Each gives a new last layer, so none retrains the network."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

BLOCK_IMAGES = 16384


class Head(NamedTuple):
    """A last layer: a row of weights and a bias for each class."""

    weight: Tensor
    bias: Tensor

    def scores(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features, self.weight.T)


def logit_adjust(head: Head, frequencies: Tensor, tau: float) -> Head:
    """Predict from z − τ·log π (Menon et al. 2021)."""
    return Head(head.weight, head.bias - tau * frequencies.log())


def tau_norm(head: Head, tau: float) -> Head:
    """Divide each class's weights by ‖w‖^τ, and drop the bias (Kang et al. 2020)."""
    norms = head.weight.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return Head(head.weight / norms**tau, torch.zeros_like(head.bias))


def nearest_class_mean(features: Tensor, targets: Tensor, classes: int) -> Head:
    """Score by (x − μ)·m, with m the unit-length class mean of centred, normalised features (Kang et al.)."""
    centre, sums = features.mean(dim=0), features.new_zeros(classes, features.shape[1])
    for rows, labels in zip(features.split(BLOCK_IMAGES), targets.split(BLOCK_IMAGES), strict=True):
        sums.index_add_(0, labels, functional.normalize(rows - centre, dim=1))
    means = functional.normalize(sums, dim=1)
    return Head(means, -means @ centre)


def retrain_last_layer(
    features: Tensor, targets: Tensor, classes: int, decays: Sequence[float]
) -> Iterator[Head]:
    """Fit a new last layer under uniform sampling, for each weight decay in turn (Kang et al.'s cRT)."""
    centre = features.mean(dim=0)
    spread = (
        features.var(dim=0).sum().sqrt().clamp(min=1e-12)
    )  # so that a decay means the same for any network
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)

    def head() -> Head:
        return Head(weight / spread, bias - weight @ centre / spread)

    for decay in decays:
        yield _fit_uniformly(head, [weight, bias], decay, features, targets)


def scale_classes(head: Head, features: Tensor, targets: Tensor, decays: Sequence[float]) -> Iterator[Head]:
    """Learn one scale per class under uniform sampling, for each pull toward 1 (Kang et al.'s LWS)."""
    logs = torch.zeros_like(head.bias, requires_grad=True)

    def scaled() -> Head:
        return Head(head.weight * logs.exp()[:, None], head.bias * logs.exp())

    for decay in decays:
        yield _fit_uniformly(scaled, [logs], decay, features, targets)


def _fit_uniformly(
    head: Callable[[], Head], parameters: list[Tensor], decay: float, features: Tensor, targets: Tensor
) -> Head:
    """Minimise the cross-entropy that uniform sampling has on average, with decay on the first parameter."""
    counts = torch.bincount(targets)
    shares = 1 / (len(counts) * counts[targets])
    optimizer = torch.optim.LBFGS(parameters, max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        total = decay / 2 * parameters[0].square().sum()
        total.backward()
        for rows, labels, share in zip(
            *(one.split(BLOCK_IMAGES) for one in (features, targets, shares)), strict=True
        ):
            loss = functional.cross_entropy(head().scores(rows), labels, reduction="none") @ share
            loss.backward()
            total = total.detach() + loss.detach()
        return total

    optimizer.step(closure)
    return Head(*(tensor.detach().clone() for tensor in head()))
