"""Model folders: writing a trial's, reading any, and copying one as an export.

A timm network is saved as timm saves it. Any other is *layered*: `model.safetensors` holds the trained layers, and
the backbone lies in a folder of its own. The trials that leave a backbone frozen all point to one copy of it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from search_spaces.config.keys import from_dict
from search_spaces.config.references import resolved_args
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from search_spaces.trials import BackboneSpec, TrialSpec
from storage.fs.checksums import check_files, check_weights_file, write_checksums
from storage.fs.paths import StoragePath, resolve_path
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.backbone import ENCODER_PREFIX, OWN_BACKBONE, Backbone, LoadedNetwork
from trainables.backbones.classifier import (
    LinearClassifier,
    linear_classifier_name,
    state_with_classifier,
)
from trainables.backbones.libraries import frozen_encoder, open_backbone
from trainables.backbones.model_config import (
    EXTENDED_FORMAT,
    LAYERED_FORMAT,
    is_layered,
    preprocessing_config,
    read_model_config,
)
from trainables.backbones.network import VIEWS, EncoderNetwork
from trainables.backbones.own_backbone import OwnBackbone
from trainables.backbones.weights import StateDict, read_safetensors, write_safetensors
from trainables.own_code import explaining_mistakes, find_in_source

CLASSIFIER_KEYS = ("classifier.weight", "classifier.bias")


@dataclass(frozen=True, kw_only=True)
class OwnClassifier:
    """All that building it again needs: the text of the user's file, and what its class was given."""

    source: str
    recipe: str
    args: dict[str, Any]
    counts: list[int]
    width: int

    @classmethod
    def of_trial(cls, trial: TrialFolder, spec: TrialSpec, width: int) -> "OwnClassifier":
        counts = trial.images().query("split == 'train'")["label"].value_counts(sort=False).tolist()
        return cls.of_spec(spec, counts, width)

    @classmethod
    def of_spec(cls, spec: TrialSpec, counts: list[int], width: int) -> "OwnClassifier":
        """Files and teachers serve only training, and do not travel with a model."""
        recipe = spec.training.recipe
        assert recipe
        return cls(
            source=spec.recipe_source or "",
            recipe=recipe.class_name,
            args=resolved_args(recipe.args, lambda *_: None),
            counts=counts,
            width=width,
        )

    def build(self) -> nn.Module:
        with explaining_mistakes(
            "The model's own classifier, built with None for files and teachers", "building it"
        ):
            recipe = find_in_source(self.source, "recipe.py", self.recipe)(
                torch.tensor(self.counts), **self.args
            )
            classifier: nn.Module = recipe.classifier(self.width, len(self.counts))
        return classifier


def save_trial_model(trial: TrialFolder, spec: TrialSpec, state: StateDict, classes: Sequence[str]) -> None:
    """Write a trial's `model/`. `state` holds the weights that its method trained."""
    backbone = open_backbone(spec.model)
    about: dict[str, Any] = {"trial": spec.id, "method": spec.method}
    layers = {key: value for key, value in state.items() if not key.startswith(ENCODER_PREFIX)}
    if spec.method_info.freezes_backbone:
        shared = frozen_backbone_folder(trial, spec)
        if not (shared / backbone.weights_name).exists():
            save_frozen_backbone(trial, spec)
        _save_layers(trial.model, spec.model, state, classes, about, f"../../../backbones/{shared.name}")
    elif len(layers) < len(state):
        encoder = backbone.create_encoder()
        encoder.load_state_dict(
            {key.removeprefix(ENCODER_PREFIX): state[key] for key in state.keys() - layers.keys()}
        )
        _save_backbone(backbone, encoder, trial.model / OWN_BACKBONE)
        own = (
            OwnClassifier.of_trial(trial, spec, backbone.feature_width(encoder))
            if "classifier" in spec.own_hooks
            else None
        )
        _save_layers(trial.model, spec.model, layers, classes, about, OWN_BACKBONE, own)
    else:
        _save_as_timm(trial.model, spec.model, state, classes, about)
    write_checksums(trial.model, ["model.safetensors"])


def copy_trial_model(
    source: TrialFolder, trial: TrialFolder, spec: TrialSpec, classes: Sequence[str]
) -> None:
    """Give a trial the model of another, under its own names for the classes. The weights are not stored again."""
    config = read_model_config(SavedModel(source.model).folder)
    for name in source.model.files():
        if name != "config.json":
            (source.model / name).link_to(trial.model / name)
    config["longtail"]["trial"] = trial.id
    if spec.method_info.freezes_backbone and spec.model.starting_trial:  # which has another id too
        theirs, own = SavedModel(source.model).backbone_weights.parent, frozen_backbone_folder(trial, spec)
        for name in theirs.files() if own != theirs else ():
            (theirs / name).link_to(own / name)
        config |= {"backbone_folder": f"../../../backbones/{own.name}", "backbone": asdict(spec.model)}
    (trial.model / "config.json").write_json(config | {"label_names": list(classes)})


def frozen_backbone_folder(trial: TrialFolder, spec: TrialSpec) -> StoragePath:
    """Say where the workspace keeps the backbone of a trial that leaves it frozen."""
    return trial.frozen_backbone(fingerprint(spec.model.frozen().identity()))


def save_frozen_backbone(trial: TrialFolder, spec: TrialSpec) -> None:
    """Write that backbone from its starting weights."""
    encoder = frozen_encoder(spec.model, trial.cache)
    _save_backbone(open_backbone(spec.model), encoder, frozen_backbone_folder(trial, spec))


def _save_backbone(backbone: Backbone, encoder: nn.Module, folder: StoragePath) -> None:
    with folder.listed():
        backbone.save_encoder(encoder, folder)
        write_checksums(folder, [name for name in folder.names() if not name.startswith(".")])


def _save_as_timm(
    folder: StoragePath,
    spec: BackboneSpec,
    state: StateDict,
    classes: Sequence[str],
    about: Mapping[str, Any],
) -> None:
    from trainables.backbones.timm_files import save_network

    save_network(
        folder, spec, state, classes, {**about, "decode": spec.decode, "pixel_range": spec.pixel_range}
    )


def _save_layers(
    folder: StoragePath,
    spec: BackboneSpec,
    layers: StateDict,
    classes: Sequence[str],
    about: Mapping[str, Any],
    backbone_folder: str,
    own_classifier: OwnClassifier | None = None,
) -> None:
    is_new = spec.layer_widths or spec.views != "one" or own_classifier or spec.library == OwnBackbone.library
    write_safetensors(folder / "model.safetensors", layers)
    config = {
        "num_classes": len(classes),
        "label_names": list(classes),
        "pretrained_cfg": preprocessing_config(spec),
        "backbone_folder": backbone_folder,
        "backbone": asdict(replace(spec, weights_file=None)),
        **({"own_classifier": asdict(own_classifier)} if own_classifier else {}),
        "longtail": {
            "format": EXTENDED_FORMAT if is_new else LAYERED_FORMAT,
            "started_from": spec.name,
            "pixel_range": spec.pixel_range,
            **about,
        },
    }
    (folder / "config.json").write_json(config)


class SavedModel:
    """A model folder, in any store. A layered one gives its classifier without loading its backbone."""

    def __init__(self, folder: StoragePath) -> None:
        self.folder = folder
        self._config = read_model_config(folder)
        self.is_layered = is_layered(self._config)
        self.classes: list[str] = self._config["label_names"]
        self.trial_id: str = self._config["longtail"].get("trial", "")
        self.method: str = self._config["longtail"].get("method", "")
        self.precision: str | None = self._config["longtail"].get("precision")
        check_weights_file(folder / "model.safetensors")

    @cached_property
    def layers(self) -> StateDict:
        """The trained layers of a layered model."""
        return read_safetensors(self.folder / "model.safetensors") if self.is_layered else {}

    @property
    def spec(self) -> BackboneSpec:
        """The backbone of a layered model."""
        spec: BackboneSpec = from_dict(BackboneSpec, self._config["backbone"])
        return spec

    @property
    def own_classifier(self) -> OwnClassifier | None:
        described = self._config.get("own_classifier")
        return OwnClassifier(**described) if described else None

    @property
    def own_code(self) -> list[str]:
        """Name the parts of it that are its maker's Python code, which loading it runs."""
        has_own_network = self.is_layered and self.spec.library == OwnBackbone.library
        return ["network"] * has_own_network + ["classifier"] * bool(self.own_classifier)

    @cached_property
    def backbone_weights(self) -> StoragePath:
        """The weights file in the folder that a layered model names, once that folder has been checked."""
        folder = StoragePath(resolve_path(self._config["backbone_folder"], self.folder.url))
        file = folder / open_backbone(self.spec).weights_name
        if not folder.exists():
            raise BadInput(
                f"The backbone of {self.folder} is missing: there is no {file}. A trial's model needs its "
                "workspace around it; `longtail export` writes one that stands alone."
            )
        if not check_files(folder):
            check_weights_file(file)
        return file

    @cached_property
    def loaded(self) -> LoadedNetwork:
        """The whole network."""
        if not self.is_layered:
            from trainables.backbones.timm_files import load_network

            loaded = load_network(self.folder, self._config)
            decode = self._config["longtail"].get("decode", loaded.backbone.decode)
            pixel_range = tuple(self._config["longtail"].get("pixel_range", ()))
            return replace(loaded, backbone=replace(loaded.backbone, decode=decode, pixel_range=pixel_range))
        encoder = open_backbone(self.spec).frozen_encoder(read_safetensors(self.backbone_weights))
        own_classifier = self.own_classifier.build() if self.own_classifier else None
        with self.folder.trying("load the weights in"):
            network = EncoderNetwork.from_trained_layers(
                encoder, self.layers, VIEWS[self.spec.views], own_classifier
            )
        return LoadedNetwork(network, self.spec, self.classes)

    def classifier(self) -> LinearClassifier | None:
        """Return the last layer, if it is a single linear one."""
        if self.is_layered:
            return LinearClassifier.from_layers(self.layers)
        network = self.loaded.network
        return LinearClassifier.of(network) if linear_classifier_name(network) else None

    def export(
        self, folder: StoragePath, classifier: LinearClassifier | None, about: Mapping[str, Any]
    ) -> None:
        """Write a copy that stands alone, with another classifier if one is given."""
        if self.is_layered and not self._is_plain_timm_model():
            layers = self.layers | (classifier.as_layers() if classifier else {})
            self.backbone_weights.parent.copy_into(folder / OWN_BACKBONE)
            _save_layers(folder, self.spec, layers, self.classes, about, OWN_BACKBONE, self.own_classifier)
        else:
            network = self._as_timm_network() if self.is_layered else self.loaded.network
            state = state_with_classifier(network, classifier) if classifier else dict(network.state_dict())
            _save_as_timm(
                folder, self.spec if self.is_layered else self.loaded.backbone, state, self.classes, about
            )
        write_checksums(folder, ["model.safetensors"])

    def _is_plain_timm_model(self) -> bool:
        """Say whether this is a timm encoder and a linear layer, which timm can hold as one model."""
        return (
            self.spec.library == "timm"
            and self.spec.views == "one"
            and self.layers.keys() == set(CLASSIFIER_KEYS)
        )

    def _as_timm_network(self) -> nn.Module:
        blank = replace(self.spec, weights="random")
        network = open_backbone(blank).build(len(self.classes), seed=0, cache=self.folder)
        network.load_state_dict(read_safetensors(self.backbone_weights), strict=False)
        classifier = LinearClassifier.from_layers(self.layers)
        network.load_state_dict(state_with_classifier(network, classifier))
        return network
