"""An adapter trial (LIFT, Shi et al. 2024): the fine-tuning loop, on small modules inside a frozen transformer."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from search_spaces.trials import StopConditions
from storage.workspace.records import HistoryRow
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.classifier import LinearClassifier
from trainables.backbones.libraries import open_backbone
from trainables.backbones.network import EncoderNetwork, transformer_blocks
from trainables.backbones.weights import StateDict
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.inference.features import FeatureExtractor
from trainables.linear.whitened_means import class_means
from trainables.worker import Worker

COSINE_SCALE = 25


def run(folder: TrialFolder, worker: Worker, stop: StopConditions) -> Iterator[HistoryRow]:
    """Train the adapters and a cosine classifier."""
    return AdapterLoop(TrialData(folder), worker).epochs(stop)


def usual_width(classes: int, blocks: int) -> int:
    """Choose the widest power of two at which the adapters have no more weights than the classifier."""
    return int(2 ** max(0, math.floor(math.log2(classes / (2 * blocks)))))


class CosineClassifier(nn.Module):
    """Scores features of unit length by their cosine to each class's weights."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, features: Tensor) -> Tensor:
        return functional.linear(features, COSINE_SCALE * functional.normalize(self.weight, dim=1))


class AdapterLoop(TrainingLoop):
    """Differs from a fine-tune only in the network that it trains."""

    def build_network(self) -> nn.Module:
        means = self._class_means_of_frozen_features()
        encoder = open_backbone(self.spec.model).starting_encoder(self.data.folder.cache)
        encoder.requires_grad_(False)
        width = self.spec.adapter.width or usual_width(len(means), len(transformer_blocks(encoder)))
        torch.manual_seed(self.spec.seed)
        classifier = CosineClassifier(functional.normalize(means, dim=1))
        return EncoderNetwork(encoder, classifier, centre=torch.zeros(means.shape[1]), adapter_width=width)

    def _class_means_of_frozen_features(self) -> Tensor:
        data = self.data
        extractor = FeatureExtractor.of_backbone(self.spec.model, data.folder.cache)
        features = extractor.load(data.images("train"), data.images_root, self.worker)

        return class_means(features, torch.from_numpy(data.targets["train"]), len(data.classes))

    def weights_to_save(self, trained: StateDict) -> StateDict:
        """Fold the cosine and its scale into a linear layer, which remedies and calibration can work on."""
        weight = COSINE_SCALE * functional.normalize(trained["classifier.weight"], dim=1)
        return trained | LinearClassifier(weight, torch.zeros(len(weight))).as_layers()
