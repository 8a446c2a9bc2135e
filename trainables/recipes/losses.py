"""The built-in losses, and the ways of sampling an epoch's images that they allow for."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from search_spaces.config.training import Training

# A class is drawn in proportion to its number of images, raised to this power.
SAMPLING_POWER = {"natural": 1.0, "sqrt": 0.5, "uniform": 0.0}


BETA = 0.9999


def class_frequencies(counts: np.ndarray, sampling: str) -> np.ndarray:
    """Return π: how often training sees each class."""
    weights = counts.astype(np.float64) ** SAMPLING_POWER[sampling]
    return weights / weights.sum()


def draw_rows(targets: np.ndarray, sampling: str, rng: np.random.Generator) -> np.ndarray:
    """Return an epoch's images: one shuffle, or as many draws of a class and then of an image."""
    if sampling == "natural":
        return rng.permutation(len(targets))
    counts = np.bincount(targets)
    drawn_classes = rng.choice(len(counts), size=len(targets), p=class_frequencies(counts, sampling))
    drawn_within_class = rng.integers(counts[drawn_classes])
    images_by_class = np.argsort(targets, kind="stable")
    class_starts = np.cumsum(counts) - counts
    return images_by_class[class_starts[drawn_classes] + drawn_within_class]


@dataclass(frozen=True)
class ClassSampling:
    """`training.sampling`. Its order follows from the trial's seed and the epoch alone."""

    sampling: str
    seed: int

    def sample(self, targets: Tensor, epoch: int, generator: torch.Generator) -> np.ndarray:
        return draw_rows(targets.numpy(), self.sampling, np.random.default_rng([self.seed, epoch]))


def class_balanced_weights(counts: np.ndarray) -> np.ndarray:
    """Weigh classes by the inverse of their effective number of images (Cui et al. 2019)."""
    weights = (1 - BETA) / (1 - BETA**counts)
    return weights * len(counts) / weights.sum()


def as_soft(targets: Tensor, classes: int) -> Tensor:
    """Give each image a share for each class."""
    if targets.ndim == 2:
        return targets
    return torch.zeros(len(targets), classes, device=targets.device).scatter_(1, targets[:, None], 1.0)


class CrossEntropy(nn.Module):
    """Cross-entropy, with label smoothing and the classes' weights. The other losses change only `by_class`."""

    balanced_weights: Tensor
    smoothing: Tensor

    def __init__(self, counts: np.ndarray, training: Training) -> None:
        super().__init__()
        self.settings = training
        self.add_constant("balanced_weights", class_balanced_weights(counts))
        self.add_constant("smoothing", np.full(len(counts), training.label_smoothing))

    def add_constant(self, name: str, values: np.ndarray) -> None:
        self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def by_class(self, scores: Tensor) -> Tensor:
        """Give the loss that each image would have as a member of each class."""
        return -functional.log_softmax(scores, dim=1)

    def loss(self, scores: Tensor, targets: Tensor, features: Tensor | None, epoch: int) -> Tensor:
        losses = self.by_class(scores)
        losses = losses.lerp(losses.mean(dim=1, keepdim=True), self.smoothing)
        weights = as_soft(targets, scores.shape[1])
        if self.settings.loss == "class_balanced":
            weights = weights * self.balanced_weights
        elif self.settings.reweight_from and epoch >= self.settings.reweight_from:
            # The images' mean weight stays at 1, so that the steps do not shrink (Cao et al. 2019).
            weights = weights * self.balanced_weights
            weights = weights / weights.sum(dim=1).mean()
        return (weights * losses).sum(dim=1)


class LogitAdjusted(CrossEntropy):
    """The cross-entropy of the scores plus the logarithms of the classes' frequencies (Menon et al. 2021)."""

    offset: Tensor

    def __init__(self, counts: np.ndarray, training: Training) -> None:
        super().__init__(counts, training)
        self.add_constant("offset", np.log(class_frequencies(counts, training.sampling)))

    def by_class(self, scores: Tensor) -> Tensor:
        return super().by_class(scores + self.offset)


class Focal(CrossEntropy):
    """Cross-entropy times (1 − p)^γ (Lin et al. 2017)."""

    def by_class(self, scores: Tensor) -> Tensor:
        losses = super().by_class(scores)
        # At exactly 0, a power under 1 would have no finite gradient.
        doubt = (-torch.expm1(-losses)).clamp(min=1e-12)
        return doubt**self.settings.focal_gamma * losses


class Ldam(CrossEntropy):
    """The true class's cosine loses a margin in proportion to n^(−1/4) (Cao et al. 2019)."""

    margins: Tensor

    def __init__(self, counts: np.ndarray, training: Training, cosine_scale: float) -> None:
        super().__init__(counts, training)
        margins = counts**-0.25
        self.add_constant("margins", cosine_scale * training.ldam_margin * margins / margins.max())

    def by_class(self, scores: Tensor) -> Tensor:
        # The loss is softplus(rivals − own + margin), where `rivals` is the log-sum-exp of the other classes.
        total = scores.logsumexp(dim=1, keepdim=True)
        is_top = as_soft(scores.argmax(dim=1), scores.shape[1]).bool()
        without_top = scores.masked_fill(is_top, -torch.inf)
        # Subtracting the top class from the total would lose every digit, so its rivals are summed afresh.
        rivals = torch.where(
            is_top,
            without_top.logsumexp(dim=1, keepdim=True),
            total + torch.log1p(-(without_top - total).exp()),
        )
        return functional.softplus(rivals - scores + self.margins)


def built_in_loss(counts: np.ndarray, training: Training, cosine_scale: float) -> CrossEntropy:
    """Build the loss that `training.loss` names, for classes with these counts."""
    if training.loss == "ldam":
        return Ldam(counts, training, cosine_scale)
    kinds = {"logit_adjusted": LogitAdjusted, "focal": Focal}
    return kinds.get(str(training.loss), CrossEntropy)(counts, training)
