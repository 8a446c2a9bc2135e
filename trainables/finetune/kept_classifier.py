"""`training.init: keep`: the classifier of the starting weights."""

from typing import Any

from torch import nn
from torch.nn import functional

from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from storage.fs.paths import StoragePath
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.classifier import linear_classifier_name
from trainables.backbones.libraries import open_backbone
from trainables.backbones.weights import read_safetensors
from trainables.recipes.cosine import CosineClassifier


def keep_classifier(network: Any, model: BackboneSpec, cache: StoragePath) -> None:
    """Load it from under the name that Longtail saves it by, or that the backbone's library gives it."""
    backbone = open_backbone(model)
    if model.starting_trial:
        tensors = read_safetensors(TrialFolder.model_of(model.starting_trial, cache) / "model.safetensors")
    else:
        tensors = backbone.starting_weights(cache) or {}
    classifier: nn.Module = network.get_classifier()
    wanted = classifier.state_dict()
    for name in ("own_classifier", "classifier", linear_classifier_name(backbone.meta_model())):
        found = {key: tensors.get(f"{name}.{key}") for key in wanted}
        if all(value is not None and value.shape == wanted[key].shape for key, value in found.items()):
            classifier.load_state_dict(found)
            if isinstance(classifier, CosineClassifier):  # it was saved with its scale multiplied in
                classifier.weight.data = functional.normalize(classifier.weight.data, dim=1)
            return
    raise BadInput("training.init cannot be keep: the starting weights have no classifier for these classes.")
