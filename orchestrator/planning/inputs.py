"""The things outside a study file that its settings name: backbones and their weights."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from orchestrator.planning.own_code import OwnCode
from search_spaces.config.clashes import refuse_clashes, refuse_ignored
from search_spaces.config.families import defaults_of_cell
from search_spaces.config.keys import merge, nest, without_sections
from search_spaces.config.settings import Model, Settings
from search_spaces.config.validation import with_values
from search_spaces.errors import BadInput, ConfigError, InsufficientData
from search_spaces.hashing import fingerprint
from search_spaces.trials import BackboneSpec, TrialSpec
from storage.workspace.migrations import defaults_as_they_ran
from storage.workspace.records import ResolvedBackbone, ResolvedInputs
from trainables.backbones.classifier import has_batch_norm, linear_classifier_name
from trainables.backbones.libraries import describe_backbone, open_backbone
from trainables.backbones.network import transformer_blocks
from trainables.backbones.sources import Unreachable

# A stored backbone's key leaves these out while they have their defaults.
OPTIONAL_KEYS = ("decode", "pixel_range", "features", "views")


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
        self.earlier = earlier
        self._earlier_backbones = {entry.key: entry for entry in earlier.backbones}
        self._backbones = dict(self._earlier_backbones) if as_recorded else {}
        self.as_recorded = as_recorded
        self.own_code = OwnCode(study_folder, earlier, as_recorded)
        self._meta_models: dict[str, nn.Module] = {}

    def backbone(self, settings: Settings, start: TrialSpec | None = None) -> BackboneSpec:
        """Describe a cell's backbone, which may `start` from a trial, and check that it can serve the cell."""
        method = settings.method_info
        needs_linear_classifier = (
            not method.trains_on_images
            or settings.remedy != "none"
            or bool(settings.training.classifier_stage)
        )
        entry = self._entry(settings)
        backbone = entry.backbone.starting_from(start.id) if start else entry.backbone
        if start:
            _check_start(settings, backbone, start, self.own_code.hooks(settings))
        has_run = entry == self._earlier_backbones.get(entry.key)
        if has_run and not method.trains_on_images:
            return backbone  # its library takes seconds to import, and its features may all be stored
        meta_model = self.meta_model(backbone)
        if needs_linear_classifier and linear_classifier_name(meta_model) is None:
            raise BadInput(
                f"{backbone.name} does not end in one linear layer, which an SVM, a probe, a remedy and "
                "a classifier stage need."
            )
        if method.trains_on_images and settings.training.init == "probe":
            _check_probe_start(backbone, meta_model)
        if (
            method.trains_on_images
            and settings.training.batch_norm != "train"
            and not has_batch_norm(meta_model)
        ):
            raise BadInput(f"training.batch_norm would do nothing, since {backbone.name} has no batch norm.")
        if method.needs_transformer and not transformer_blocks(meta_model):
            raise BadInput(
                f"method {method.name} needs a vision transformer, and {backbone.name} is none. "
                "Set model.name to one, such as facebook/dinov2-small."
            )
        return backbone

    def with_defaults(
        self, written: Mapping[str, Any], searched: Mapping[str, Any], settings: Settings
    ) -> Settings:
        """Lay what the user wrote over the `training` defaults of the cell's backbone, and check the whole."""
        if not settings.method_info.trains_on_images:
            return settings
        hooks = self.own_code.hooks(settings)
        training = merge(written, *(nest(key, value) for key, value in searched.items())).get("training", {})
        entry = self._entry(settings)
        defaults = (
            defaults_of_cell(entry.defaults, settings, training, hooks)
            if entry.defaults
            else defaults_as_they_ran(entry.training_defaults, settings, training, hooks)
        )
        try:
            if defaults:
                settings = with_values(merge({"training": defaults}, written), searched)
            refuse_ignored(settings, hooks)
            refuse_clashes(settings, hooks)
        except ConfigError as problem:
            if searched:  # other candidates may do
                raise
            raise BadInput(str(problem)) from None
        return settings

    def _entry(self, settings: Settings) -> ResolvedBackbone:
        trains_on_images = settings.method_info.trains_on_images
        has_layers = settings.method_info.reads_layers and settings.model.features == "layers"
        model = asdict(settings.model) | {"features": "layers" if has_layers else "last"}
        model = without_sections(model, [key for key in OPTIONAL_KEYS if model[key] == getattr(Model(), key)])
        key = fingerprint([model, trains_on_images])
        if key not in self._backbones:
            backbone = self._describe(settings)
            backbone = replace(backbone, pixel_range=backbone.pixel_range or self._pixel_range)
            if has_layers:
                backbone = self._with_layer_widths(backbone, key)
            defaults = (
                open_backbone(backbone).training_defaults(self.meta_model(backbone))
                if trains_on_images
                else None
            )
            self._backbones[key] = ResolvedBackbone(key=key, backbone=backbone, defaults=defaults)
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

    def meta_model(self, backbone: BackboneSpec) -> nn.Module:
        """Return the backbone's network without values."""
        key = fingerprint([backbone.name, backbone.config, backbone.args, backbone.image_size])
        if key not in self._meta_models:
            self._meta_models[key] = open_backbone(backbone).meta_model()
        return self._meta_models[key]

    def to_record(self) -> ResolvedInputs:
        """Add what has been resolved to the earlier record."""
        backbones = self._earlier_backbones | self._backbones
        return replace(self.own_code.added_to(self.earlier), backbones=tuple(backbones.values()))


def _check_start(
    settings: Settings, backbone: BackboneSpec, start: TrialSpec, hooks: tuple[str, ...]
) -> None:
    key = f"start_from: {settings.start_from}"
    if start.method_info.freezes_backbone:
        raise BadInput(
            f"{key} has method {start.method}, which leaves its backbone as it was. Name a fine-tune."
        )
    if start.model.name != backbone.name:
        raise BadInput(f"{key} trains {start.model.name}, and this cell has model.name {backbone.name}.")
    classifiers = [
        (each.classifier, "classifier" in own)
        for each, own in ((settings.training, hooks), (start.training, start.own_hooks))
    ]
    if settings.training.init == "keep" and classifiers[0] != classifiers[1]:
        raise BadInput(f"{key} has another kind of classifier, so training.init cannot be keep.")


def _check_probe_start(backbone: BackboneSpec, meta_model: nn.Module) -> None:
    if backbone.weights == "random":
        raise BadInput(
            "training.init cannot be probe when model.weights is random: there is nothing to probe."
        )
    if linear_classifier_name(meta_model) is None:
        raise BadInput(f"training.init cannot be probe: {backbone.name} does not end in one linear layer.")
