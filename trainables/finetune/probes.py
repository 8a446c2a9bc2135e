"""Linear probes inside a fine-tune: to start its classifier from, and to judge whether it has learnt.

This is LP-FT (Kumar et al. 2022).
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from search_spaces.reuse import settings_until
from storage.progress import heartbeat
from storage.workspace.scores import Scores
from trainables.backbones.classifier import LinearClassifier, linear_classifier_name, state_with_classifier
from trainables.backbones.network import to_unit_length
from trainables.data.trial_data import TrialData
from trainables.inference.features import FeatureExtractor
from trainables.linear.logistic import logistic_path
from trainables.linear.whitened_means import class_means, whitened_means
from trainables.metrics import FAR_BELOW, class_accuracy, share_of_way_from_chance
from trainables.recipes.cosine import CosineClassifier
from trainables.recipes.losses import class_frequencies
from trainables.worker import Worker

# More would cost a large trial memory and time, for a start that its first epoch overtakes.
MOST_IMAGES_PER_CLASS = 100
# The C of logistic regression, for features whose mean squared length is 1.
PENALTY = 10.0
OWN_CLASSIFIER_STEPS = 300
OWN_CLASSIFIER_RATE = 0.01
OWN_CLASSIFIER_BATCH = 512


TRAINING_IMAGES_PER_CLASS = 20
HELD_OUT_IMAGES_PER_CLASS = 10
SHRINKAGE = 0.5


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
    # The sample's class frequencies give way to those that the loss expects the scores to have.
    training = data.spec.training
    is_balanced = settings_until(training, epoch=1).balances_classes
    expected = class_frequencies(data.class_counts, "uniform" if is_balanced else training.sampling)
    prior = torch.from_numpy(np.log(expected * len(rows) / np.bincount(targets[rows]))).float()
    if not linear_classifier_name(network):
        torch.manual_seed(data.spec.seed)  # loading features may or may not have drawn from it
        _fit_own_classifier(classifier, features, sampled, prior)
        return
    centre = features.mean(dim=0)
    length = (features - centre).square().sum(dim=1).mean().sqrt().clamp(min=1e-12)
    [probe] = logistic_path((features - centre) / length, sampled, len(data.classes), [PENALTY])
    weight = probe.weight / length
    network.load_state_dict(
        state_with_classifier(network, LinearClassifier(weight, probe.bias + prior - weight @ centre))
    )


def _fit_own_classifier(classifier: nn.Module, features: Tensor, targets: Tensor, prior: Tensor) -> None:
    """Train a user's module of any form alone, which is all that a probe is."""
    parameters = [parameter for parameter in classifier.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, OWN_CLASSIFIER_RATE)
    for step in range(OWN_CLASSIFIER_STEPS):
        heartbeat()
        optimizer.param_groups[0]["lr"] = OWN_CLASSIFIER_RATE * (1 - step / OWN_CLASSIFIER_STEPS)
        batch = torch.randperm(len(features))[:OWN_CLASSIFIER_BATCH]
        functional.cross_entropy(classifier(features[batch]) - prior, targets[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()


def probe_accuracy(data: TrialData, test_scores: Scores, worker: Worker) -> float | None:
    """Score whitened class means on the starting backbone, unless the trial cannot be far below them."""
    classes = len(data.classes)
    if data.spec.model.weights == "random" or not len(test_scores):
        return None
    if (
        share_of_way_from_chance(class_accuracy(test_scores, data.targets["test"]), 100 / classes)
        >= FAR_BELOW
    ):
        return None
    extractor = FeatureExtractor.of_backbone(data.spec.frozen_model, data.folder.cache)
    train = data.sample_of_each_class("train", TRAINING_IMAGES_PER_CLASS)
    test = data.sample_of_each_class("test", HELD_OUT_IMAGES_PER_CLASS)
    known = extractor.load(data.images("train").iloc[train], data.images_root, worker)
    held_out = extractor.load(data.images("test").iloc[test], data.images_root, worker)
    centre = known.mean(dim=0)
    targets = torch.from_numpy(data.targets["train"][train])
    [probe] = whitened_means(to_unit_length(known, centre), targets, classes, [SHRINKAGE])
    return class_accuracy(probe.scores(to_unit_length(held_out, centre)).numpy(), data.targets["test"][test])
