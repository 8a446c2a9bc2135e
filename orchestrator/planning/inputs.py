"""The things outside a study file that its settings name: backbones, weights files and users' losses."""

from dataclasses import asdict, replace

import numpy as np
from torch import nn

from search_spaces.config.settings import Model, OwnLoss, Settings
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from search_spaces.shapes.subsets import Subset
from search_spaces.trials import BackboneSpec
from storage.fs.paths import StoragePath, decode_text, resolve_path
from storage.workspace.records import ResolvedBackbone, ResolvedInputs
from trainables.backbones.classifier import linear_classifier_name
from trainables.backbones.libraries import describe_backbone, open_backbone
from trainables.finetune.losses import check_loss


class InputResolver:
    """Looks up and checks each input once. Those in `recorded` are taken as they were, whatever has become of them."""

    def __init__(self, study_folder: str, recorded: ResolvedInputs | None = None) -> None:
        recorded = recorded or ResolvedInputs()
        self._study_folder = study_folder
        self._backbones = {entry.key: entry.backbone for entry in recorded.backbones}
        self._losses = dict(recorded.losses)
        self._recorded_keys = set(self._backbones)
        self._outlines: dict[str, nn.Module] = {}

    def backbone(self, settings: Settings) -> BackboneSpec:
        """Describe a cell's backbone, and check that it can serve the cell's method and remedy."""
        method = settings.method_info
        key = fingerprint([asdict(settings.model), method.trains_on_images])
        if key in self._recorded_keys:
            return self._backbones[key]
        if key not in self._backbones:
            self._backbones[key] = describe_backbone(
                self._with_resolved_paths(settings.model), method.trains_on_images
            )
        backbone = self._backbones[key]
        has_linear_classifier = linear_classifier_name(self.outline(backbone)) is not None
        if not has_linear_classifier and (not method.trains_on_images or settings.remedy != "none"):
            raise BadInput(
                f"{backbone.name} does not end in one linear layer, which an SVM and a remedy need."
            )
        return backbone

    def _with_resolved_paths(self, model: Model) -> Model:
        if model.weights in ("pretrained", "random"):
            return model
        return replace(model, weights=resolve_path(model.weights, self._study_folder))

    def outline(self, backbone: BackboneSpec) -> nn.Module:
        """Return the backbone's network without values."""
        key = fingerprint([backbone.name, backbone.args, backbone.image_size])
        if key not in self._outlines:
            self._outlines[key] = open_backbone(backbone).outline()
        return self._outlines[key]

    def loss_source(self, settings: Settings, subset: Subset) -> str | None:
        """Return the text of the user's own loss, if the cell has one, having tried it out."""
        loss = settings.training.loss
        if not settings.method_info.trains_on_images or not isinstance(loss, OwnLoss):
            return None
        key = fingerprint(asdict(loss))
        if key not in self._losses:
            file = StoragePath(resolve_path(loss.file, self._study_folder))
            if not file.is_file():
                raise BadInput(f"training.loss: there is no file {file}.")
            source = decode_text(file.read(), file).replace("\r\n", "\n")
            check_loss(settings.training, np.array(subset.counts), source)
            self._losses[key] = source
        return self._losses[key]

    def to_record(self, earlier: ResolvedInputs) -> ResolvedInputs:
        """Add what has been resolved to an earlier record."""
        backbones = {entry.key: entry.backbone for entry in earlier.backbones} | self._backbones
        return ResolvedInputs(
            backbones=tuple(
                ResolvedBackbone(key=key, backbone=backbone) for key, backbone in backbones.items()
            ),
            losses=earlier.losses | self._losses,
        )
