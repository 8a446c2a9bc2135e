"""A finished trial's classifier, and the features that enter it."""

from functools import cached_property

import pandas as pd
import torch
from torch import Tensor

from storage.fs.paths import StoragePath
from storage.workspace.scores import Scores, with_offsets
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.classifier import LinearClassifier
from trainables.data.trial_data import TrialData
from trainables.inference.features import FeatureExtractor
from trainables.inference.model import TrainedModel
from trainables.worker import Worker


class FinishedTrial:
    """Its features are loaded only when they are asked for."""

    def __init__(self, folder: TrialFolder, worker: Worker) -> None:
        self.data = TrialData(folder)
        self.method = self.data.spec.method_info
        self._worker = worker
        self._model = TrainedModel(folder.model.url)
        self.train_targets = torch.from_numpy(self.data.targets["train"]).to(worker.device)
        self._stored_scores = folder.scores()
        self._features: dict[str, Tensor] = {}

    @property
    def has_linear_classifier(self) -> bool:
        return self._model.saved.classifier() is not None

    @cached_property
    def classifier(self) -> LinearClassifier:
        classifier = self._model.saved.classifier()
        assert classifier, "planning refuses a remedy for any other network"
        return classifier.copy_to(self._worker.device)

    @cached_property
    def _extractor(self) -> FeatureExtractor:
        cache = self.data.folder.cache
        if self.method.trains_on_images:
            return self._model.extractor(cache, self._model.precision)
        return FeatureExtractor.of_backbone(self.data.spec.model, cache)

    def features_of(self, images: pd.DataFrame, root: StoragePath) -> Tensor:
        """Return what enters the classifier for each image."""
        if images.empty:
            return self.classifier.weight[:0]
        features = self._extractor.load(images, root, self._worker)
        return self._model.head.classifier_inputs(features).to(self._worker.device)

    def features(self, part: str) -> Tensor:
        if part not in self._features:
            self._features[part] = self.features_of(self.data.images(part), self.data.images_root)
        return self._features[part]

    def scores(self, classifier: LinearClassifier, part: str) -> Scores:
        """Score one part with another classifier. If only the bias differs, the stored scores serve."""
        if classifier.weight is self.classifier.weight:
            return with_offsets(
                self._stored_scores[part], (classifier.bias - self.classifier.bias).cpu().numpy()
            )
        return classifier.scores_to_keep(self.features(part))
