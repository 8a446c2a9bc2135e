"""The things outside a study file that its settings name: backbones, weights files and users' losses."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import nn

from search_spaces.config.keys import without_sections
from search_spaces.config.settings import Augment, Model, OwnLoss, Settings
from search_spaces.errors import BadInput, InsufficientData
from search_spaces.hashing import fingerprint
from search_spaces.methods import ADAPTER
from search_spaces.shapes.subsets import Subset
from search_spaces.trials import BackboneSpec
from storage.fs.paths import StoragePath, decode_text, resolve_path
from storage.workspace.records import ResolvedBackbone, ResolvedInputs
from trainables.backbones.classifier import linear_classifier_name
from trainables.backbones.libraries import describe_backbone, open_backbone
from trainables.backbones.network import transformer_blocks
from trainables.backbones.sources import Unreachable
from trainables.finetune.losses import check_loss

# Settings that earlier records' keys do not have. They are left out while they have their defaults.
LATER_KEYS = ("decode", "pixel_range", "features")
CROP_KEYS = ("area", "aspect", "padding")


class InputResolver:
    """Looks up and checks each input once.

    `earlier` is the workspace's record. With `as_recorded`, its inputs are taken as they were, whatever has become
    of them. Without, they are looked up afresh, and the record only spares a backbone that has run its check.
    `pixel_range` is the collection's.
    """

    def __init__(
        self,
        study_folder: str,
        earlier: ResolvedInputs,
        *,
        as_recorded: bool = False,
        may_be_offline: bool = False,
        pixel_range: tuple[float, ...] = (),
    ) -> None:
        self._pixel_range = pixel_range
        self._may_be_offline = may_be_offline
        self._study_folder = study_folder
        self._earlier = earlier
        self._earlier_backbones = {entry.key: entry for entry in earlier.backbones}
        self._backbones = dict(self._earlier_backbones) if as_recorded else {}
        self._losses = dict(earlier.losses) if as_recorded else {}
        self._outlines: dict[str, nn.Module] = {}

    def backbone(self, settings: Settings) -> BackboneSpec:
        """Describe a cell's backbone, and check that it can serve the cell's method and remedy."""
        method = settings.method_info
        needs_linear_classifier = not method.trains_on_images or settings.remedy != "none"
        entry = self._entry(settings)
        backbone = entry.backbone
        has_run = entry == self._earlier_backbones.get(entry.key)
        if has_run and not method.trains_on_images:
            return backbone  # its library takes seconds to import, and its features may all be stored
        outline = self.outline(backbone)
        if needs_linear_classifier and linear_classifier_name(outline) is None:
            raise BadInput(
                f"{backbone.name} does not end in one linear layer, which an SVM, a probe and a remedy need."
            )
        if method.trains_on_images and settings.training.init == "probe":
            _check_probe_start(backbone, outline)
        if method.needs_transformer and not transformer_blocks(outline):
            raise BadInput(
                f"method {method.name} needs a vision transformer, and {backbone.name} is none. "
                "Set model.name to one, such as facebook/dinov2-small."
            )
        return backbone

    def training_defaults(self, settings: Settings) -> dict[str, Any]:
        """Return the `training` settings that a cell takes from its backbone, unless the user has written them."""
        defaults = self._entry(settings).training_defaults
        own = defaults.get(settings.method) or defaults.get(settings.training.optimizer, {})
        has_own_crops = any(
            getattr(settings.training.augment, key) != getattr(Augment(), key) for key in CROP_KEYS
        )
        return without_sections(own, ["augment"]) if has_own_crops else own

    def _entry(self, settings: Settings) -> ResolvedBackbone:
        trains_on_images = settings.method_info.trains_on_images
        has_layers = settings.method_info.reads_layers and settings.model.features == "layers"
        model = asdict(settings.model) | {"features": "layers" if has_layers else "last"}
        model = without_sections(model, [key for key in LATER_KEYS if model[key] == getattr(Model(), key)])
        key = fingerprint([model, trains_on_images])
        if key not in self._backbones:
            backbone = self._describe(settings)
            backbone = replace(backbone, pixel_range=backbone.pixel_range or self._pixel_range)
            if has_layers:
                backbone = self._with_layer_widths(backbone, key)
            defaults = open_backbone(backbone).training_defaults() if trains_on_images else {}
            if trains_on_images and backbone.eval_crop == "full":
                # A subject at the edge of the frame is in few crops, and they would all bear its label.
                defaults[ADAPTER.name] = {"augment": {"whole": True}}
            self._backbones[key] = ResolvedBackbone(key=key, backbone=backbone, training_defaults=defaults)
        return self._backbones[key]

    def _with_layer_widths(self, backbone: BackboneSpec, key: str) -> BackboneSpec:
        earlier = self._earlier_backbones.get(key)
        if earlier and replace(earlier.backbone, layer_widths=()) == backbone:
            return earlier.backbone  # its library takes seconds to import
        return replace(backbone, layer_widths=open_backbone(backbone).layer_widths())

    def _describe(self, settings: Settings) -> BackboneSpec:
        try:
            return describe_backbone(
                settings.model, settings.method_info.trains_on_images, self._study_folder
            )
        except Unreachable as problem:
            if self._may_be_offline:
                raise InsufficientData(str(problem)) from None
            raise

    def outline(self, backbone: BackboneSpec) -> nn.Module:
        """Return the backbone's network without values."""
        key = fingerprint([backbone.name, backbone.config, backbone.args, backbone.image_size])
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

    def to_record(self) -> ResolvedInputs:
        """Add what has been resolved to the earlier record."""
        backbones = self._earlier_backbones | self._backbones
        return ResolvedInputs(backbones=tuple(backbones.values()), losses=self._earlier.losses | self._losses)


def _check_probe_start(backbone: BackboneSpec, outline: nn.Module) -> None:
    if backbone.weights == "random":
        raise BadInput(
            "training.init cannot be probe when model.weights is random: there is nothing to probe."
        )
    if linear_classifier_name(outline) is None:
        raise BadInput(f"training.init cannot be probe: {backbone.name} does not end in one linear layer.")
