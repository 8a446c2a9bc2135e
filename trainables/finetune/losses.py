"""Training losses, each a module from scores and targets to a loss."""

import sys
import types

import numpy as np
import torch
from torch import nn

from search_spaces.config.settings import OwnLoss, Training
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from trainables.data.order import class_frequencies

BETA = 0.9999


class CrossEntropy(nn.Module):
    """Cross-entropy of scores plus a fixed offset, with each image weighted by its class."""

    offset: torch.Tensor
    weights: torch.Tensor

    def __init__(self, offset: np.ndarray, weights: np.ndarray, smoothing: float) -> None:
        super().__init__()
        self.register_buffer("offset", torch.tensor(offset, dtype=torch.float32), persistent=False)
        self.register_buffer("weights", torch.tensor(weights, dtype=torch.float32), persistent=False)
        self.smoothing = smoothing

    def forward(self, scores: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        # torch's own `weight` divides by the micro-batch's weights, which would make its size matter.
        losses = nn.functional.cross_entropy(
            scores + self.offset, targets, reduction="none", label_smoothing=self.smoothing
        )
        return (losses * self.weights[targets]).mean()


def class_balanced_weights(counts: np.ndarray) -> np.ndarray:
    """Weigh classes by the inverse of their effective number of images (Cui et al. 2019)."""
    weights = (1 - BETA) / (1 - BETA**counts)
    return weights * len(counts) / weights.sum()


def build_loss(training: Training, counts: np.ndarray, source: str | None = None) -> nn.Module:
    """Build `training.loss` for classes with these counts, in label order."""
    if isinstance(training.loss, OwnLoss):
        return _own_loss(training.loss, counts, source or "")
    offset = np.zeros(len(counts))
    weights = np.ones(len(counts))
    if training.loss == "logit_adjusted":
        offset = np.log(class_frequencies(counts, training.sampling))
    elif training.loss == "class_balanced":
        weights = class_balanced_weights(counts)
    return CrossEntropy(offset, weights, training.label_smoothing)


def _own_loss(loss: OwnLoss, counts: np.ndarray, source: str) -> nn.Module:
    """Run the text of a user's file as a module, and build the class that it defines."""
    file = loss.file
    name = loss.class_name
    module_name = f"longtail_loss_{fingerprint(source)}"
    module = sys.modules.setdefault(module_name, types.ModuleType(module_name))
    exec(compile(source, file, "exec"), vars(module))
    if not hasattr(module, name):
        raise BadInput(f"training.loss: {file} defines no {name}.")
    built = getattr(module, name)(torch.tensor(counts), **loss.args)
    if not isinstance(built, nn.Module):
        raise BadInput(f"training.loss: {name} in {file} must be a torch.nn.Module.")
    return built


def check_loss(training: Training, counts: np.ndarray, source: str) -> None:
    """Try a user's loss on made-up scores, so that a slip in it costs no GPU time."""
    assert isinstance(training.loss, OwnLoss)
    try:
        scores = torch.zeros(2, len(counts), requires_grad=True)
        build_loss(training, counts, source)(scores, torch.tensor([0, 1])).mean().backward()
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(
            f"training.loss: {training.loss.use} raised {type(error).__name__}: {error}. It is built with the "
            "class counts and its args, and called with scores and targets."
        ) from None
