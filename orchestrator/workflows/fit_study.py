"""The study that `fit` writes into its workspace."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from orchestrator.planning.collection import read_collection
from orchestrator.planning.loading import (
    AnyStudySettings,
    Overrides,
    default_workspace,
    load_options,
    override_values,
    with_resolved_paths,
)
from orchestrator.rendering import render
from orchestrator.workflows.study_text import collection_keys
from search_spaces.config.experiments import nest_dotted_keys
from search_spaces.config.keys import as_text, flatten, merge, within, without_sections
from search_spaces.config.study import Study
from search_spaces.config.study_file import parse_study
from search_spaces.config.yaml_text import parse_yaml
from search_spaces.errors import BadInput
from search_spaces.hashing import fingerprint
from search_spaces.templates.backbones import CPU_BACKBONE, GPU_BACKBONE
from storage.fs.paths import StoragePath, decode_text, resolve_path
from trainables.backbones.sources import ModelFolder, find_source

COPIES_FILE = "copies-found-by-fit.csv"
FOLDS = 5
BATCH_SIZES = (16, 32, 64, 128)
UPDATES_PER_EPOCH = 20

SIGNATURE = "# While this file is as `longtail fit` wrote it ({}), the next fit replaces it.\n"


@dataclass(frozen=True, kw_only=True)
class FitStudy:
    """The file's keys, with an experiment named after each method, and the user's `overrides`."""

    file: StoragePath
    workspace: str
    keys: dict[str, Any]
    overrides: dict[str, Any]

    def text(self, methods: Sequence[str]) -> str:
        """Write the study with the experiments of these methods."""
        document = merge(self.keys, nest_dotted_keys(self.overrides))
        document["experiments"] = {method: document["experiments"][method] for method in methods}
        body = render("fit.yaml.j2", document=document)
        return SIGNATURE.format(fingerprint(body)) + body

    def parse(self, methods: Sequence[str]) -> Study:
        """Return the study as it will be once written."""
        study = parse_study(self.text(methods), "fit", default_name="fit")
        return with_resolved_paths(
            replace(study, workspace=self.workspace, folder=self.workspace), self.workspace
        )

    def write(self, methods: Sequence[str]) -> None:
        self.file.write(self.text(methods))

    def with_duplicates(self, name: str) -> "FitStudy":
        """Return the study with a file of copies that lies beside it."""
        return replace(self, keys=merge(self.keys, {"collection": {"duplicates": name}}))

    def has_experiment(self, method: str) -> bool:
        """Say whether an earlier `fit` wrote this method's experiment."""
        return self.file.exists() and f"\n  {method}:\n".encode() in self.file.read()

    def forgotten_options(self) -> list[str]:
        """List the options that the last `fit` in this workspace had, and that this one has not been given."""
        if not self.file.exists():
            return []
        earlier = _settings_in(decode_text(self.file.read(), self.file))
        now = _settings_in(self.text(["probe"]))
        files = earlier.pop("collection.corrections", [])
        options = [
            f"--corrections {resolve_path(file, self.workspace)}"
            for file in files
            if file not in now.get("collection.corrections", [])
        ]
        for key, value in earlier.items():
            is_back_at_default = key in ("model.name", "split.folds") and now[key] != value
            if key not in self.overrides and (key not in now or is_back_at_default):
                options.append(f"--set {key}={as_text(value)}")
        return options

    def check_not_edited(self) -> None:
        """Refuse to replace a study that the user has written, or has grown out of ours."""
        if not self.file.exists():
            return
        first_line, _, body = decode_text(self.file.read(), self.file).partition("\n")
        if f"{first_line}\n" != SIGNATURE.format(fingerprint(body)):
            raise BadInput(
                f"{self.file} is not as `fit` wrote it, and is left as it is. Run it with `longtail run`, give "
                "another --workspace, or replace it with --force."
            )


def _settings_in(text: str) -> dict[str, Any]:
    """Read a study that `fit` wrote, without the collection's path and what `fit` adds as it goes."""
    document, _ = parse_yaml(text, "fit")
    settings = without_sections(flatten(document), ["experiments", "collection.path"])
    return {key: value for key, value in settings.items() if key != "collection" and value != COPIES_FILE}


def design_fit(
    collection: str,
    model: str | None,
    workspace: str | None,
    overrides: Overrides,
    corrections: Sequence[str] = (),
    *,
    has_gpus: bool,
) -> FitStudy:
    """Choose the backbone and the folds for a collection."""
    values = flatten(override_values(overrides)) | ({"model.name": model} if model else {})
    if corrections:
        values["collection.corrections"] = list(corrections)
    _check_keys(values)
    collection_values = {key: value for key, value in values.items() if within(key, "collection")}
    options = load_options(collection, collection_values)
    name = re.sub(r"\.(csv|tsv|txt|jsonl?|xlsx|parquet)$", "", StoragePath(options.collection.location).name)
    workspace_url = resolve_path(
        workspace or values.pop("workspace", None) or default_workspace(f"fit-{name}")
    )
    file = StoragePath(workspace_url) / "study.yaml"

    annotations = read_collection(without_duplicates(options), annotations_only=True)
    has_groups = (annotations.table["group"] != "").any()
    keys: dict[str, Any] = {
        "name": f"fit-{name}"[:200],
        "collection": nest_dotted_keys({"collection": collection_keys(options.collection, file)})[
            "collection"
        ],
        "workspace": ".",
        "split": {"source": "drawn", "folds": FOLDS, "scope": "collection" if has_groups else "class"},
        "model": {"name": GPU_BACKBONE if has_gpus else CPU_BACKBONE},
    }
    keys["experiments"] = {"probe": {"method": "probe"}, "adapter": {"method": "adapter"}}
    if "training.batch_size" not in values:
        keys["experiments"]["adapter"]["training"] = {
            "batch_size": _adapter_batch_size(len(annotations.table))
        }
    if annotations.groups_are_sites:
        keys["model"]["eval_crop"] = "full"  # an animal can be anywhere in a camera's frame
    own_values = without_sections(values, ["collection", "workspace"])
    return FitStudy(file=file, workspace=workspace_url, keys=keys, overrides=_with_absolute_paths(own_values))


def without_duplicates(settings: AnyStudySettings) -> AnyStudySettings:
    """Leave out `collection.duplicates`, so that groups stay as the collection gives them."""
    return replace(settings, collection=replace(settings.collection, duplicates=None))


def _adapter_batch_size(images: int) -> int:
    """Take LIFT's 128, or less where an epoch would then make too few updates to learn anything."""
    fitting = [size for size in BATCH_SIZES if images >= UPDATES_PER_EPOCH * size]
    return max(fitting, default=min(BATCH_SIZES))


def _check_keys(values: Mapping[str, Any]) -> None:
    for key in values:
        is_other_experiment = within(key, "experiments") and not re.match(
            r"experiments\.(probe|adapter)\.", key
        )
        if key == "method" or is_other_experiment:
            raise BadInput(
                f"--set {key}: fit has two experiments, probe and adapter. For others, add to the study that it "
                "writes, and use `longtail run`."
            )


def _with_absolute_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the meaning of paths that were typed here, in a file that lies elsewhere."""
    resolved = dict(values)
    for key, value in values.items():
        if key.endswith("model.name") and isinstance(source := find_source(str(value), "."), ModelFolder):
            resolved[key] = source.path.url
        elif key.endswith(("model.weights", "training.loss.use")) and value not in ("pretrained", "random"):
            resolved[key] = resolve_path(str(value))
    return resolved
