"""An adapter trial (LIFT, Shi et al. 2024): the fine-tuning loop, on small modules inside a frozen transformer."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from search_spaces.reuse import Sharing
from search_spaces.trials import StopConditions
from storage.workspace.records import HistoryRow
from trainables.backbones.libraries import open_backbone
from trainables.backbones.network import VIEWS, EncoderNetwork, transformer_blocks
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.inference.features import FeatureExtractor
from trainables.linear.whitened_means import class_means
from trainables.recipes.cosine import CosineClassifier
from trainables.recipes.recipe import Recipe
from trainables.worker import Worker


def run(data: TrialData, worker: Worker, stop: StopConditions, sharing: Sharing) -> Iterator[HistoryRow]:
    """Train the adapters and a cosine classifier."""
    return AdapterLoop(data, worker, stop, sharing).epochs()


def usual_width(classes: int, blocks: int) -> int:
    """Choose the widest power of two at which the adapters have no more weights than the classifier."""
    return int(2 ** max(0, math.floor(math.log2(classes / (2 * blocks)))))


class AdapterLoop(TrainingLoop):
    """Differs from a fine-tune only in the network that it trains."""

    cosine_scale = 25

    def build_network(self, recipe: Recipe) -> nn.Module:
        means = self._class_means_of_frozen_features()
        encoder = open_backbone(self.spec.model).starting_encoder(self.data.folder.cache)
        encoder.requires_grad_(False)
        width = self.spec.adapter.width or usual_width(len(means), len(transformer_blocks(encoder)))
        torch.manual_seed(self.spec.seed)
        classifier = CosineClassifier(means, self.cosine_scale)
        centre = torch.zeros(means.shape[1])
        return EncoderNetwork(encoder, classifier, centre, width, views=VIEWS[self.spec.model.views])

    def _class_means_of_frozen_features(self) -> Tensor:
        data = self.data
        extractor = FeatureExtractor.of_backbone(self.spec.frozen_model, data.folder.cache)
        features = extractor.load(data.images("train"), data.images_root, self.worker)

        return class_means(features, torch.from_numpy(data.targets["train"]), len(data.classes))
