"""Blending classifiers on several depths of a backbone, with weights that held-out images choose.

Early layers know textures, and late ones know the things in web photographs. No one choice suits every collection.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from trainables.backbones.classifier import LinearClassifier

MOST_ITERATIONS = 25
# Keeps the weights finite where some member makes no mistake.
DECAY = 1e-4
SMALLEST_SHARE = 0.01


def fit_blend(scores: Tensor, targets: Tensor) -> tuple[float, ...]:
    """Weigh members × images × classes of held-out scores, for the least class-averaged cross-entropy."""
    sizes = scores.std(dim=2).mean(dim=1).clamp(min=1e-9)
    alike = scores / sizes[:, None, None]
    shares = 1 / torch.bincount(targets)[targets]
    roots = torch.full([len(scores)], 0.5, requires_grad=True)  # squared, so that no weight is negative
    optimizer = torch.optim.LBFGS([roots], max_iter=MOST_ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        losses = functional.cross_entropy(
            torch.tensordot(roots.square(), alike, 1), targets, reduction="none"
        )
        total = losses @ shares / shares.sum() + DECAY * roots.pow(4).sum()
        total.backward()
        return total

    with torch.enable_grad():
        optimizer.step(loss)
    weights = roots.detach().square()
    return tuple((weights * (weights >= SMALLEST_SHARE * weights.sum()) / sizes).tolist())


def blended(members: Sequence[LinearClassifier], weights: Sequence[float]) -> LinearClassifier:
    """Fold linear classifiers into one."""
    pairs = list(zip(members, weights, strict=True))
    return LinearClassifier(
        torch.stack([weight * member.weight for member, weight in pairs]).sum(dim=0),
        torch.stack([weight * member.bias for member, weight in pairs]).sum(dim=0),
    )
