"""A second stage that trains only the classifier, on augmented images of all classes equally.

`crt` and `lws` are from Kang et al. (2020), and `mislas` from Zhong et al. (2021).
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from search_spaces.config.training import Schedule, Training
from trainables.recipes.losses import CrossEntropy

# MiSLAS's values for CIFAR-100-LT at ratio 100
HEAD_SMOOTHING = 0.4
TAIL_SMOOTHING = 0.1
CLASSIFIER_SHARE_OF_RATE = 0.2


def settings_of_stage(training: Training) -> Training:
    """Keep the first stage's batches, optimizer and augmentation, and nothing else of its method."""
    stage = training.classifier_stage
    assert stage
    kept = ("workers", "batch_size", "piece_size", "reference_batch", "precision", "augment", "batch_norm")
    kept_of_optimizer = ("optimizer", "momentum", "nesterov", "weight_decay", "decay_all", "clip_norm")
    return replace(
        Training(**{key: getattr(training, key) for key in kept + kept_of_optimizer}),
        lr=stage.lr or training.lr,
        schedule=Schedule(kind="cosine"),
        sampling="uniform",
        max_epochs=stage.epochs,
        patience=None,
        select="last5" if training.select == "last5" else "last",
    )


class Retraining(CrossEntropy):
    """cRT: the classifier starts afresh."""

    def start(self, classifier: Any) -> None:
        classifier.reset_parameters()

    def parameter_groups(self, network: Any) -> list[dict[str, Any]]:
        return [{"params": list(network.get_classifier().parameters())}]


class Scaling(CrossEntropy):
    """LWS: the classifier stays as it is, and each class's score is multiplied by a learnt scale."""

    def __init__(self, counts: np.ndarray, training: Training) -> None:
        super().__init__(counts, training)
        self.scales = nn.Parameter(torch.ones(len(counts)))

    def start(self, classifier: Any) -> None:
        pass

    def parameter_groups(self, network: Any) -> list[dict[str, Any]]:
        return []

    def loss(self, scores: Tensor, targets: Tensor, features: Tensor | None, epoch: int) -> Tensor:
        return super().loss(scores * self.scales, targets, features, epoch)

    @torch.no_grad()
    def fold_into(self, classifier: Any) -> None:
        """Multiply the scales into the classifier's weights and bias."""
        for parameter in classifier.parameters():
            parameter.movedim(0, -1).mul_(self.scales)


class Mislas(Scaling):
    """MiSLAS: the scales and the classifier train, and common classes' labels are smoothed more than rare ones'."""

    def __init__(self, counts: np.ndarray, training: Training) -> None:
        super().__init__(counts, training)
        commonness = (counts - counts.min()) / max(np.ptp(counts), 1)
        self.add_constant(
            "smoothing", TAIL_SMOOTHING + (HEAD_SMOOTHING - TAIL_SMOOTHING) * np.sin(np.pi / 2 * commonness)
        )

    def parameter_groups(self, network: Any) -> list[dict[str, Any]]:
        rate = CLASSIFIER_SHARE_OF_RATE * self.settings.lr
        return [{"params": list(network.get_classifier().parameters()), "lr": rate}]


STAGES: dict[str, type[Retraining | Scaling]] = {"crt": Retraining, "lws": Scaling, "mislas": Mislas}
