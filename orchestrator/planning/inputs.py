"""The things outside a study file that its settings name: backbones, weights files and users' code."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from torch import nn

from search_spaces.config.clashes import refuse_clashes, refuse_ignored
from search_spaces.config.families import defaults_of_cell, for_whole_frames
from search_spaces.config.keys import merge, nest, without_sections
from search_spaces.config.settings import Model, Settings
from search_spaces.config.validation import with_values
from search_spaces.errors import BadInput, ConfigError, InsufficientData
from search_spaces.hashing import fingerprint
from search_spaces.methods import ADAPTER
from search_spaces.shapes.subsets import Subset
from search_spaces.trials import BackboneSpec, TrialSpec
from storage.workspace.records import ResolvedBackbone, ResolvedInputs
from trainables.backbones.classifier import has_batch_norm, linear_classifier_name
from trainables.backbones.libraries import describe_backbone, open_backbone
from trainables.backbones.network import transformer_blocks
from trainables.backbones.own_backbone import is_own_network
from trainables.backbones.sources import Unreachable
from trainables.finetune.dry_run import hooks_of, try_own_code
from trainables.own_code import read_source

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
        self._earlier = earlier
        self._earlier_backbones = {entry.key: entry for entry in earlier.backbones}
        self._backbones = dict(self._earlier_backbones) if as_recorded else {}
        self._as_recorded = as_recorded
        self._sources = dict(earlier.losses) if as_recorded else {}
        self._hooks = dict(earlier.hooks)
        self._tried: set[str] = set()
        self._meta_models: dict[str, nn.Module] = {}

    def backbone(self, settings: Settings) -> BackboneSpec:
        """Describe a cell's backbone, and check that it can serve the cell's method and remedy."""
        method = settings.method_info
        needs_linear_classifier = (
            not method.trains_on_images
            or settings.remedy != "none"
            or bool(settings.training.classifier_stage)
        )
        entry = self._entry(settings)
        backbone = entry.backbone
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
        hooks = self.own_hooks(settings)
        training = merge(written, *(nest(key, value) for key, value in searched.items())).get("training", {})
        if defaults := defaults_of_cell(self._entry(settings).training_defaults, settings, training, hooks):
            settings = with_values(merge({"training": defaults}, written), searched)
        try:
            refuse_ignored(settings, hooks)
            refuse_clashes(settings, hooks)
        except ConfigError as problem:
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
                else {}
            )
            if trains_on_images and backbone.eval_crop == "full":
                defaults = for_whole_frames(defaults, [ADAPTER.name])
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

    def meta_model(self, backbone: BackboneSpec) -> nn.Module:
        """Return the backbone's network without values."""
        key = fingerprint([backbone.name, backbone.config, backbone.args, backbone.image_size])
        if key not in self._meta_models:
            self._meta_models[key] = open_backbone(backbone).meta_model()
        return self._meta_models[key]

    def sources(self, settings: Settings) -> dict[str, str]:
        """Return the text of the file of each of the user's classes, by its key."""
        own_classes = settings.training.own_classes if settings.method_info.trains_on_images else {}
        for name, own in own_classes.items():
            if (key := fingerprint(asdict(own))) not in self._sources:
                self._sources[key] = read_source(f"training.{name}", own.file, self._study_folder)
        return {name: self._sources[fingerprint(asdict(own))] for name, own in own_classes.items()}

    def own_hooks(self, settings: Settings) -> tuple[str, ...]:
        """Name the methods of the cell's own recipe."""
        recipe = settings.training.recipe
        source = self.sources(settings).get("recipe")
        if not (recipe and source is not None):
            return ()
        key = fingerprint([recipe.class_name, source])
        if key not in self._hooks:
            self._hooks[key] = hooks_of(recipe, source)
        return self._hooks[key]

    def try_own_code(self, spec: TrialSpec, subset: Subset) -> None:
        """Try the user's classes once with each backbone, and with each of the settings that they work with."""
        training = spec.training
        key = fingerprint(
            [str(training.own_classes), str(training.mix), training.classifier, spec.model.identity()]
        )
        if training.own_classes and not self._as_recorded and key not in self._tried:
            try_own_code(spec, np.array(subset.counts))
            self._tried.add(key)

    def edited_files(self, settings: Settings, spec: TrialSpec) -> tuple[str, ...]:
        """Name the user's files that are there, and no longer have the text that a trial ran."""
        ran = {own.file: getattr(spec, f"{key}_source") for key, own in spec.training.own_classes.items()}
        if is_own_network(settings.model.name):
            ran[settings.model.name.rpartition(":")[0]] = open_backbone(spec.model).config["source"]
        edited = []
        for file, source in ran.items():
            with suppress(BadInput):
                edited += [file] * (read_source("", file, self._study_folder) != source)
        return tuple(edited)

    def to_record(self) -> ResolvedInputs:
        """Add what has been resolved to the earlier record."""
        backbones = self._earlier_backbones | self._backbones
        return ResolvedInputs(
            backbones=tuple(backbones.values()),
            losses=self._earlier.losses | self._sources,
            hooks=self._hooks,
        )


def _check_probe_start(backbone: BackboneSpec, meta_model: nn.Module) -> None:
    if backbone.weights == "random":
        raise BadInput(
            "training.init cannot be probe when model.weights is random: there is nothing to probe."
        )
    if linear_classifier_name(meta_model) is None:
        raise BadInput(f"training.init cannot be probe: {backbone.name} does not end in one linear layer.")
