"""The study that `fit` runs, and writes into its workspace."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.fitting.options import STUDY_FILE, FitOptions
from orchestrator.fitting.steps import STEPS, TRAINING_STEPS
from orchestrator.planning.collection import read_collection
from orchestrator.planning.loading import collection_keys, load_options, with_resolved_paths
from orchestrator.rendering import render
from search_spaces.config.experiments import nest_dotted_keys
from search_spaces.config.keys import merge, within, without_sections
from search_spaces.config.study import Study
from search_spaces.config.study_file import build_study
from search_spaces.config.validation import KeyLocations
from search_spaces.hashing import fingerprint
from search_spaces.templates.backbones import CPU_BACKBONE, GPU_BACKBONE
from storage.collection.loading import Collection
from storage.fs.paths import StoragePath, decode_text
from storage.fs.records import write_record
from storage.workspace.layout import FIT_RECORD_FILE
from storage.workspace.records import FitRecord
from storage.workspace.study_folder import StudyFolder

FOLDS = 5
# Several layers' features take twelve times the memory and the disk.
MOST_FOR_LAYERS = 30_000
# In images times classes. Each of logistic regression's steps costs that much, and class means need only one pass.
MOST_FOR_LOGISTIC_ON_CPU = 200_000_000


@dataclass(frozen=True)
class FitStudy:
    """The `keys` that `fit` chose, with an experiment for each step so far. The user's options come on top."""

    options: FitOptions
    keys: dict[str, Any]

    @property
    def file(self) -> StoragePath:
        return self.options.workspace / STUDY_FILE

    def with_keys(self, keys: dict[str, Any]) -> "FitStudy":
        return replace(self, keys=merge(self.keys, keys))

    def _document(self) -> dict[str, Any]:
        document = merge(self.keys, nest_dotted_keys(without_sections(self.options.values, ["collection"])))
        return document | {
            "experiments": {step: document["experiments"][step] for step in self.keys["experiments"]}
        }

    def study(self) -> Study:
        folder = self.options.workspace.url
        study = build_study(self._document(), KeyLocations("fit"), self.options.name)
        return with_resolved_paths(
            replace(study, workspace=folder, folder=folder, file=self.file.url, location=self.file.url),
            folder,
        )

    def write(self, gainful: Sequence[str] | None = None) -> None:
        """Write that study for `longtail run`, and the record for the next fit, with the steps behind a new export."""
        text = render("fit.yaml.j2", document=self._document())
        options = self.options
        present = [fingerprint(decode_text(self.file.read(), self.file))] if self.file.exists() else []
        steps = options.gainful
        if gainful is not None:
            steps.clear()
            steps |= {step: self.keys["experiments"][step] for step in gainful}
        record = FitRecord(
            gainful=steps,
            workspace=options.workspace.url,
            collection=options.collection,
            options=options.values,
            methods=tuple(self.keys["experiments"]),
            studies=(*present, fingerprint(text)),
            saved_corrections=options.save_corrections(),
        )
        write_record(options.workspace / FIT_RECORD_FILE, record)
        self.file.write(text)


def design_fit(options: FitOptions, has_gpus: bool) -> tuple[FitStudy, Collection]:
    """Check the options, read the collection, and choose the backbone. Copies are not joined yet."""
    collection_values = {key: value for key, value in options.values.items() if within(key, "collection")}
    source = load_options(options.collection, collection_values).collection
    keys: dict[str, Any] = {
        "name": options.name,
        **nest_dotted_keys({"collection": collection_keys(source, options.workspace / STUDY_FILE)}),
        "workspace": ".",
        "split": {"source": "drawn", "folds": FOLDS, "folds_by": "content"},
        "model": {"name": GPU_BACKBONE if has_gpus else CPU_BACKBONE, "eval_crop": "full"},
        "experiments": {"probe": {"method": "probe"}},
    }
    design = FitStudy(options, keys)
    every_step = {step: {"method": step if step in TRAINING_STEPS else "probe"} for step in STEPS}
    study = design.with_keys(
        {"experiments": every_step}
    ).study()  # so that a mistake in any shows before any work
    collection = read_collection(
        replace(study, collection=replace(study.collection, duplicates=None)),
        folder=StudyFolder.of(study),
    )

    if collection.groupings:  # folds test every image anyway, so even a photographer may as well keep to one
        design = design.with_keys({"split": {"scope": "collection"}})
    scores = len(collection.table) * collection.table["label"].nunique()
    if scores > MOST_FOR_LOGISTIC_ON_CPU and not has_gpus:
        design = design.with_keys({"probe": {"classifier": "means"}})
    # Only `best` weighs the layers. A single classifier on all of them is far worse on web photographs.
    weighs_layers = design.study().points[0].settings.probe.classifier == "best"
    if weighs_layers and len(collection.table) <= MOST_FOR_LAYERS and "model.features" not in options.values:
        design = design.with_keys({"experiments": {"probe": {"model": {"features": "layers"}}}})
    return design, collection
