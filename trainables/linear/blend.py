"""Blending classifiers on several depths of a backbone, with weights that held-out images choose.

Early layers know textures, and late ones know the things in web photographs. No one choice suits every collection.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from trainables.backbones.classifier import LinearClassifier
from trainables.linear.logistic import TOLERANCE, minimise

# Keeps the weights finite where some member makes no mistake.
DECAY = 1e-4
SMALLEST_SHARE = 0.01


def fit_blend(scores: Tensor, targets: Tensor) -> tuple[float, ...]:
    """Weigh members × images × classes of held-out scores, for the least class-averaged cross-entropy."""
    sizes = scores.std(dim=2).mean(dim=1).clamp(min=1e-9)
    alike = scores / sizes[:, None, None]
    shares = 1 / torch.bincount(targets)[targets]

    @torch.enable_grad()
    def loss_and_gradient(point: Tensor) -> tuple[float, Tensor]:
        roots = point.clone().requires_grad_()  # squared, so that no weight is negative
        losses = functional.cross_entropy(
            torch.tensordot(roots.square(), alike, 1), targets, reduction="none"
        )
        total = losses @ shares / shares.sum() + DECAY * roots.pow(4).sum()
        return total.item(), torch.autograd.grad(total, roots)[0]

    weights = minimise(loss_and_gradient, torch.ones(len(scores)), TOLERANCE).square()
    return tuple((weights * (weights >= SMALLEST_SHARE * weights.sum()) / sizes).tolist())


def blended(members: Sequence[LinearClassifier], weights: Sequence[float]) -> LinearClassifier:
    """Fold linear classifiers into one."""
    pairs = list(zip(members, weights, strict=True))
    return LinearClassifier(
        torch.stack([weight * member.weight for member, weight in pairs]).sum(dim=0),
        torch.stack([weight * member.bias for member, weight in pairs]).sum(dim=0),
    )
