"""Starting a fine-tune's classifier from a linear probe, so that no gradient of noise reaches the backbone.

This is LP-FT (Kumar et al. 2022).
"""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from trainables.backbones.classifier import LinearClassifier, state_with_classifier
from trainables.data.trial_data import TrialData
from trainables.inference.features import FeatureExtractor
from trainables.linear.logistic import logistic_path
from trainables.linear.whitened_means import class_means
from trainables.recipes.cosine import CosineClassifier
from trainables.recipes.sampling import class_frequencies
from trainables.worker import Worker

# More would cost a large trial memory and time, for a start that its first epoch overtakes.
MOST_IMAGES_PER_CLASS = 100
# The C of logistic regression, for features whose mean squared length is 1.
PENALTY = 10.0


def start_from_probe(network: Any, data: TrialData, worker: Worker) -> None:
    """Fit the network's classifier to the frozen features of its training images."""
    targets = data.targets["train"]
    rows = data.sample_of_each_class("train", MOST_IMAGES_PER_CLASS)
    extractor = FeatureExtractor.of_backbone(data.spec.frozen_model, data.folder.cache)
    features = extractor.load(data.images("train").iloc[rows], data.images_root, worker)
    sampled = torch.from_numpy(targets[rows])
    if isinstance(classifier := network.get_classifier(), CosineClassifier):
        classifier.weight.data = functional.normalize(
            class_means(features, sampled, len(data.classes)), dim=1
        )
        return
    centre = features.mean(dim=0)
    length = (features - centre).square().sum(dim=1).mean().sqrt().clamp(min=1e-12)
    [probe] = logistic_path((features - centre) / length, sampled, len(data.classes), [PENALTY])
    weight = probe.weight / length
    # The sample's class frequencies give way to those that the loss expects the scores to have.
    training = data.spec.training
    expected = class_frequencies(
        data.class_counts, "uniform" if training.balances_classes else training.sampling
    )
    prior = torch.from_numpy(np.log(expected * len(rows) / np.bincount(targets[rows]))).float()
    network.load_state_dict(
        state_with_classifier(network, LinearClassifier(weight, probe.bias + prior - weight @ centre))
    )
