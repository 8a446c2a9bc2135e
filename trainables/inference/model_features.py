"""A finished model in two parts: features, which can be stored, and the classifier that scores them."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from search_spaces.errors import BadInput
from search_spaces.methods import METHODS
from storage.cache.features import FeatureStore
from storage.fs.paths import StoragePath
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.classifier import BeforeClassifier, LinearClassifier
from trainables.backbones.model_files import SavedModel
from trainables.backbones.network import to_unit_length
from trainables.inference.features import FeatureExtractor
from trainables.inference.model_folder import model_fingerprint


@dataclass(frozen=True)
class ModelFeatures:
    """With a `centre`, the classifier takes centred features of unit length."""

    extractor: FeatureExtractor
    classifier: LinearClassifier
    centre: torch.Tensor | None = None

    @classmethod
    def of(cls, model: SavedModel, cache: StoragePath) -> "ModelFeatures":
        """Share the backbone's own store if the model left it as it was, so that the next model finds it filled."""
        classifier = model.classifier()
        if classifier is None:
            raise BadInput(
                f"{model.folder} does not end in one linear layer, so its features cannot be stored."
            )
        trial = TrialFolder(cache.parent / "trials" / model.trial_id)
        backbone = model.spec if model.is_layered else None
        if backbone is None and trial.has_inputs():
            # timm's layout does not say what the backbone started from.
            backbone = trial.spec().model
        method = METHODS.get(model.method)
        if backbone and method and not method.trains_on_images:
            extractor = FeatureExtractor.of_backbone(backbone, cache)
            own_encoder = replace(extractor, load_encoder=lambda: model.encoder)
            return cls(own_encoder, classifier, model.layers.get("centre"))
        extractor = FeatureExtractor(
            load_encoder=lambda: BeforeClassifier(model.loaded.network),
            backbone=model.loaded.backbone,
            store=FeatureStore.of_trial(cache, model.trial_id, model_fingerprint(model.folder.url)),
            cache=cache,
        )
        return cls(extractor, classifier)

    def scores(self, features: np.ndarray) -> np.ndarray:
        rows = torch.tensor(features)
        return self.classifier.scores(
            rows if self.centre is None else to_unit_length(rows, self.centre)
        ).numpy()
