"""`longtail init`: a commented study for a collection."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from orchestrator.planning.collection import read_collection, with_scope
from orchestrator.planning.loading import collection_keys, load_options, study_of_text
from orchestrator.planning.warnings import describe_groups
from orchestrator.rendering import render
from orchestrator.terminal import show
from search_spaces.config.study import Split, StudySettings
from search_spaces.config.study_file import parse_overrides
from search_spaces.config.training import Training
from search_spaces.errors import BadInput
from search_spaces.templates.backbones import CPU_BACKBONE, GPU_BACKBONE
from search_spaces.templates.sizes import (
    Scale,
    choose_split,
    image_size_for,
    long_tailed_dataset,
    scale_design,
)
from storage.cache.images import usual_side
from storage.collection.loading import Collection
from storage.fs.links import relative_if_near
from storage.fs.paths import StoragePath, resolve_path

log = logging.getLogger("longtail.init")

TEMPLATE_SPLITS: dict[str | None, dict[str, Any]] = {
    "tails": {"max_share": 1.0},
    "plankton": {"test": 75, "val": 10},
    "large-batch": {"val": 0},
    "cifar100-lt": {"val": 0},
}


def write_study(
    path: str,
    output: str,
    template: str | None,
    for_cpu: bool,
    overrides: Sequence[str],
    annotations_only: bool,
    hours: float | None = None,
    cluster_file: str | None = None,
) -> None:
    """Write a bundled study, or the paper's design scaled to what the collection can fill."""
    file = StoragePath(resolve_path(output))
    if file.exists():
        raise BadInput(f"{output} exists already, and is left as it is. Name another file with -o.")
    if cluster_file and not hours:
        raise BadInput("--cluster says whose --hours are meant. Give both.")
    if hours is not None and (template or annotations_only):
        raise BadInput(
            "--hours sizes the usual study by its images, so it takes no --template or --annotations-only."
        )
    settings = load_options(path, overrides)
    collection = read_collection(settings, annotations_only or template in TEMPLATE_SPLITS)
    side = None if annotations_only or template else usual_side(collection.table, collection.root)
    writer = partial(_study_writer, settings, parse_overrides(overrides), template, side, file)
    if collection.metadata and not annotations_only and template not in TEMPLATE_SPLITS:
        from orchestrator.prediction.related import find_related_before_running  # it needs torch

        draft = study_of_text(writer(collection)(Scale(for_cpu=for_cpu)), file)
        collection = find_related_before_running(collection, draft)
    text_at = writer(collection)
    text = text_at(Scale(for_cpu=for_cpu))
    if hours is not None:
        from orchestrator.cli.init_hours import (
            largest_that_fits,
        )  # it needs torch, which takes seconds to import

        text = largest_that_fits(text_at, collection, file, for_cpu, hours, cluster_file)
    file.write(text)
    for note in collection.notes:
        log.warning("Note: %s", note)
    if collection.groupings:
        log.info("%s", describe_groups(collection.table, collection.groupings))
    if not (template or for_cpu or hours):
        log.info(
            "Its fine-tunes train Inception-v3 at %d pixels for up to %d epochs, which is work for a GPU. `plan` gives "
            "the hours, and --hours or --preset cpu writes a smaller study.",
            image_size_for(side or math.inf),
            Training().max_epochs,
        )
    show(f"Wrote {output}. Next: longtail plan {output}")


def _study_writer(
    settings: StudySettings,
    user_keys: Mapping[str, Any],
    template: str | None,
    side: float | None,
    file: StoragePath,
    collection: Collection,
) -> Callable[[Scale], str]:
    """Choose a split for the collection's present groups, and give the study's text at any scale."""
    suggested = _suggested_split_keys(collection, template)
    split = replace(
        settings.split, **{key: value for key, value in suggested.items() if f"split.{key}" not in user_keys}
    )
    index = None
    if template not in TEMPLATE_SPLITS:  # the others are sized to the collection
        index = choose_split(
            collection.table,
            with_scope(split, collection),
            size_is_fixed="split.test" in user_keys or "split.val" in user_keys,
        )
        split = replace(index.split, scope=split.scope)

    def text_at(scale: Scale) -> str:
        return render(
            f"{template or 'scaled'}.yaml.j2",
            design=index
            and (long_tailed_dataset(index, scale.for_cpu) if template else scale_design(index, scale)),
            scale=scale,
            usual_side=side,
            image_size=image_size_for(side or math.inf),
            file=file.name,
            collection=collection_keys(settings.collection, file),
            split=_split_keys(split, file),
            sites=collection.groups_are_sites,
            cpu=scale.for_cpu,
            backbone=CPU_BACKBONE if scale.for_cpu else GPU_BACKBONE,
        )

    return text_at


def _suggested_split_keys(collection: Collection, template: str | None) -> dict[str, Any]:
    keys = dict(TEMPLATE_SPLITS.get(template, {}))
    if template in ("large-batch", "cifar100-lt") and "split" in collection.table:
        keys["source"] = "given"
    return keys


def _split_keys(split: Split, study_file: StoragePath) -> dict[str, Any]:
    defaults = asdict(Split(source="drawn"))
    keys = {
        key: value for key, value in asdict(split).items() if value != defaults[key] or key in ("test", "val")
    }
    if split.folds:
        del keys["test"]
    if split.extend:
        keys["extend"] = relative_if_near(split.extend, study_file.parent)
    return keys
