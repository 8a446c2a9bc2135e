"""The study that `fit` runs, and writes into its workspace."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.planning.collection import read_collection
from orchestrator.planning.fit_options import RECORD_FILE, STUDY_FILE, FitOptions
from orchestrator.planning.loading import load_options, with_resolved_paths
from orchestrator.planning.study_text import collection_keys
from orchestrator.rendering import render
from search_spaces.config.experiments import nest_dotted_keys
from search_spaces.config.keys import merge, within, without_sections
from search_spaces.config.locations import KeyLocations
from search_spaces.config.study import Study
from search_spaces.config.study_file import build_study
from search_spaces.hashing import fingerprint
from search_spaces.templates.backbones import CPU_BACKBONE, GPU_BACKBONE
from storage.collection.loading import Collection
from storage.fs.paths import StoragePath, decode_text
from storage.fs.records import write_record
from storage.workspace.layout import Workspace
from storage.workspace.records import FitRecord

METHODS_OF_FIT = ("probe", "adapter")
FOLDS = 5
# Several layers' features take eight times the memory and the disk.
MOST_FOR_LAYERS = 30_000
BATCH_SIZES = (16, 32, 64, 128)
UPDATES_PER_EPOCH = 20


@dataclass(frozen=True)
class FitStudy:
    """The `keys` that `fit` chose, with an experiment named after each method. The user's options come on top."""

    options: FitOptions
    keys: dict[str, Any]

    @property
    def file(self) -> StoragePath:
        return self.options.workspace / STUDY_FILE

    def with_keys(self, keys: dict[str, Any]) -> "FitStudy":
        return replace(self, keys=merge(self.keys, keys))

    def _document(self, methods: Sequence[str]) -> dict[str, Any]:
        document = merge(self.keys, nest_dotted_keys(without_sections(self.options.values, ["collection"])))
        return document | {"experiments": {method: document["experiments"][method] for method in methods}}

    def study(self, methods: Sequence[str]) -> Study:
        """Return the study with the experiments of these methods."""
        folder = self.options.workspace.url
        study = build_study(self._document(methods), KeyLocations("fit"), self.options.name)
        return with_resolved_paths(replace(study, workspace=folder, folder=folder), folder)

    def write(self, methods: Sequence[str]) -> None:
        """Write that study for `longtail run`, and the record for the next fit."""
        text = render("fit.yaml.j2", document=self._document(methods))
        options = self.options
        present = [fingerprint(decode_text(self.file.read(), self.file))] if self.file.exists() else []
        record = FitRecord(
            collection=options.collection,
            options=options.values,
            methods=tuple(methods),
            studies=(*present, fingerprint(text)),
            saved_corrections=options.save_corrections(),
        )
        write_record(options.workspace / RECORD_FILE, record)
        self.file.write(text)


def design_fit(options: FitOptions, has_gpus: bool) -> tuple[FitStudy, Collection]:
    """Check the options, read the collection, and choose the backbone. Copies are not joined yet."""
    collection_values = {key: value for key, value in options.values.items() if within(key, "collection")}
    source = load_options(options.collection, collection_values).collection
    keys: dict[str, Any] = {
        "name": options.name,
        **nest_dotted_keys({"collection": collection_keys(source, options.workspace / STUDY_FILE)}),
        "workspace": ".",
        "split": {"source": "drawn", "folds": FOLDS},
        "model": {"name": GPU_BACKBONE if has_gpus else CPU_BACKBONE, "eval_crop": "full"},
        "experiments": {method: {"method": method} for method in METHODS_OF_FIT},
    }
    design = FitStudy(options, keys)
    study = design.study(METHODS_OF_FIT)  # so that a mistake in either shows before any work
    collection = read_collection(
        replace(study, collection=replace(study.collection, duplicates=None)),
        workspace=Workspace.open(study.workspace),
    )

    if collection.groupings:  # folds test every image anyway, so even a photographer may as well keep to one
        design = design.with_keys({"split": {"scope": "collection"}})
    if len(collection.table) <= MOST_FOR_LAYERS and "model.features" not in options.values:
        design = design.with_keys({"experiments": {"probe": {"model": {"features": "layers"}}}})
    if "training.batch_size" not in options.values:
        batch_size = _adapter_batch_size(len(collection.table))
        design = design.with_keys({"experiments": {"adapter": {"training": {"batch_size": batch_size}}}})
    return design, collection


def _adapter_batch_size(images: int) -> int:
    """Take LIFT's 128, or less where an epoch would then make too few updates to learn anything."""
    fitting = [size for size in BATCH_SIZES if images >= UPDATES_PER_EPOCH * size]
    return max(fitting, default=min(BATCH_SIZES))
