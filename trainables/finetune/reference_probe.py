"""What a quick probe scores on a trial's images, by which the report tells whether training has done harm."""

import torch

from storage.workspace.scores import Scores
from trainables.backbones.network import to_unit_length
from trainables.data.trial_data import TrialData
from trainables.inference.features import FeatureExtractor
from trainables.linear.whitened_means import whitened_means
from trainables.metrics import FAR_BELOW, class_accuracy, share_of_way_from_chance
from trainables.worker import Worker

TRAINING_IMAGES_PER_CLASS = 20
HELD_OUT_IMAGES_PER_CLASS = 10
SHRINKAGE = 0.5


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
