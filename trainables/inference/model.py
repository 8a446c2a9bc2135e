"""A finished model, opened once: its network, classes, preprocessing, precision, thresholds and origin."""

import logging
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import nn

from search_spaces.errors import BadInput
from search_spaces.hashing import digest, fingerprint
from search_spaces.methods import METHODS
from search_spaces.trials import BackboneSpec
from storage.cache.features import FeatureStore
from storage.fs.checksums import check_files, checksum_of
from storage.fs.paths import MAKE_IT_AGAIN, AnyPath, DamagedFile, StoragePath, resolve_path
from storage.fs.records import read_record
from storage.fs.tables import read_arrays, read_parquet
from storage.runtime import TRIAGE_FILE, Thresholds
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.backbone import LoadedNetwork
from trainables.backbones.classifier import LinearClassifier, linear_classifier_name
from trainables.backbones.libraries import load_pretrained_model
from trainables.backbones.model_files import SavedModel
from trainables.inference.features import Encoder, FeatureExtractor
from trainables.inference.forward import BeforeHead, Head
from trainables.inference.nearness import NEARNESS_FILE, Nearness
from trainables.inference.origin import ModelOrigin, find_origin
from trainables.precision import PRECISION_NAMES

log = logging.getLogger("longtail.model")

SEEN_FILE = "seen.parquet"
RELATED_TRIAGE_FILE = "triage-related.json"
# What a caller may change in a model's preprocessing.
PREPROCESSING_KEYS = ("image_size", "eval_crop", "decode", "pixel_range")


class TrainedModel:
    """A model folder, a trial's folder, or a published model with its own classifier. Parts load when first used."""

    def __init__(self, name: str) -> None:
        self.name = name
        folder = StoragePath(resolve_path(name))
        if TrialFolder(folder).has_inputs():
            folder = TrialFolder(folder).model
        self.folder = folder if "/" in name or folder.exists() else None
        self._saved = SavedModel(self.folder) if self.folder else None
        if self._saved and self._saved.own_code and not self._trial:
            parts = " and ".join(self._saved.own_code)
            log.warning(
                "Note: %s carries the Python code of its maker's own %s, and using it runs that code.",
                name,
                parts,
            )
        self.classes = self._saved.classes if self._saved else self._loaded.classes
        self.backbone = self._saved.spec if self._saved and self._saved.is_layered else self._loaded.backbone

    @cached_property
    def _loaded(self) -> LoadedNetwork:
        if self._saved:
            return self._saved.loaded
        return load_pretrained_model(self.name, nearby_names=StoragePath(resolve_path(".")).names())

    @property
    def saved(self) -> SavedModel:
        """Its files, for work that needs a model of Longtail's."""
        if self._saved is None:
            raise BadInput(f"There is no model folder {self.name}. `longtail fit` makes one.")
        return self._saved

    @property
    def network(self) -> nn.Module:
        return self._loaded.network

    @cached_property
    def head(self) -> Head:
        """Its head, on the CPU wherever its network is. A layered model's backbone is not loaded for this."""
        if self._saved and self._saved.is_layered:
            layers = self._saved.layers
            return Head(
                LinearClassifier.from_layers(layers).scores, layers.get("centre"), self.backbone.layer_widths
            )
        if linear_classifier_name(self.network):
            return Head(LinearClassifier.of(self.network).copy_to(torch.device("cpu")).scores)
        return Head.of(self.network)

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Score features on the CPU."""
        return self.head.scores(torch.tensor(features)).numpy()

    @cached_property
    def precision(self) -> str:
        """The precision of the scores that its thresholds were set on, or fp32 if that is not known."""
        recorded = self._saved.precision if self._saved else None
        if self._trial and (result := self._trial.result()):
            recorded = result.hardware.precision
        return str(recorded) if recorded in PRECISION_NAMES.values() else "fp32"

    def encoder(self, precision: str) -> Encoder:
        return Encoder(load=lambda: BeforeHead(self.network), backbone=self.backbone, precision=precision)

    def extractor(self, cache: StoragePath, precision: str) -> FeatureExtractor:
        """Serve its features by way of a workspace's store."""
        store = FeatureStore.of_backbone(cache, self._as_backbone(cache)).in_precision(precision)
        return FeatureExtractor(self.encoder(precision), store, cache)

    def _as_backbone(self, cache: StoragePath) -> BackboneSpec:
        """Describe its encoder. One that training left as it was shares the features of that backbone."""
        saved = self._saved
        method = METHODS.get(saved.method) if saved else None
        if saved and method and not method.trains_on_images:
            if saved.is_layered:
                return self.backbone
            trial = TrialFolder(cache.parent / "trials" / saved.trial_id)
            if trial.has_inputs():  # timm's layout does not say what the backbone started from
                own = {key: getattr(self.backbone, key) for key in PREPROCESSING_KEYS}
                return replace(trial.spec().model, **own)
        return replace(self.backbone, weights=self._encoder_digest())

    def _encoder_digest(self) -> str:
        """Leave the classifier out, so that a trial's remedies and exports all share their features."""
        classifier = f"{linear_classifier_name(self.network)}."
        state = self.network.state_dict()
        tensors = [state[key].cpu().contiguous() for key in state if not key.startswith(classifier)]
        return fingerprint([digest(tensor.numpy().tobytes()) for tensor in tensors])

    @property
    def fingerprint(self) -> str:
        """What changes whenever the model that its name stands for does."""
        if self.folder is None:
            return self.name
        return fingerprint([checksum_of(self.folder / file) for file in ("config.json", "model.safetensors")])

    @property
    def has_thresholds(self) -> bool:
        return self.folder is not None and (self.folder / TRIAGE_FILE).exists()

    @cached_property
    def thresholds(self) -> Thresholds:
        """Its thresholds for triage. Without any, this says how to get them."""
        if self.folder:
            check_files(self.folder, [TRIAGE_FILE])
        thresholds = read_record(self.folder / TRIAGE_FILE, Thresholds) if self.folder else None
        if self.folder is None or thresholds is None:
            raise BadInput(
                f"{self.name} has no thresholds for triage. `longtail fit` makes a model with them, and so does "
                "`longtail export` of a study that has folds or validation images. Export an older model again: "
                "nothing is retrained."
            )
        if len(thresholds.accept_from) != len(self.classes):
            raise DamagedFile.at(
                self.folder / TRIAGE_FILE, "it is for another number of classes", MAKE_IT_AGAIN
            )
        return thresholds

    @cached_property
    def related_thresholds(self) -> Thresholds | None:
        """Those for images whose relatives it has trained on, if its collection had related images."""
        if self.folder is None or self.nearness is None:
            return None
        check_files(self.folder, [RELATED_TRIAGE_FILE])
        return read_record(self.folder / RELATED_TRIAGE_FILE, Thresholds)

    @cached_property
    def nearness(self) -> Nearness | None:
        if self.folder is None or not (self.folder / NEARNESS_FILE).exists():
            return None
        check_files(self.folder, [NEARNESS_FILE])
        return Nearness(**read_arrays(self.folder / NEARNESS_FILE))

    @cached_property
    def _trial(self) -> TrialFolder | None:
        """The trial in whose folder it lies, if it is no export."""
        trial = TrialFolder(self.folder.parent) if self.folder else None
        return trial if trial and trial.has_inputs() else None

    def seen_digests(self) -> set[str]:
        """Name the images that trained or chose it. An export lists them; a trial's model lies beside its images."""
        if self.folder:
            check_files(self.folder, [SEEN_FILE])
        if self.folder and (self.folder / SEEN_FILE).exists():
            return set(read_parquet(self.folder / SEEN_FILE)["digest"])
        return set(digests_seen_by(self._trial)["digest"]) if self._trial else set()

    def origin(self, workspace: AnyPath | None) -> ModelOrigin:
        """Find the workspace that made it, and the photographs of its classes."""
        return find_origin(self.saved, workspace)


def digests_seen_by(trial: TrialFolder) -> pd.DataFrame:
    """List the digests of the images that trained or chose a trial's model, or one that it started or learnt from."""
    images = trial.images()
    sources = (TrialFolder(trial.path.parent / name) for name in trial.spec().trials_needed)
    earlier = [digests_seen_by(source) for source in sources if source.has_inputs()]
    return pd.concat([images.loc[images["split"] != "test", ["digest"]], *earlier]).drop_duplicates()
