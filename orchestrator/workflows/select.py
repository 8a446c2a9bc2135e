"""Choosing the unlabelled images that are most worth labelling, and making the page to label them on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from orchestrator.curation.chooser import ImageChooser
from orchestrator.curation.review_folder import ReviewFolder, list_with_origins
from orchestrator.curation.review_page import Review, ReviewItem
from orchestrator.curation.selection import (
    Pick,
)
from orchestrator.execution.capacity import DEFAULT_MAX_WAIT, ComputeOptions
from orchestrator.execution.machines import Machines
from orchestrator.logs import logging_to_workspace
from orchestrator.planning.loading import Overrides, default_workspace
from orchestrator.prediction.features import inspect_unlabelled, store_features
from orchestrator.prediction.unlabelled import find_unlabelled_images, reading_options
from search_spaces.errors import BadInput
from storage.collection.corrections import read_corrections
from storage.collection.named_images import in_moved_project
from storage.collection.origins import remember_origins
from storage.collection.samples import sample_names
from storage.fs.checksums import check_files
from storage.fs.paths import ANYWHERE, AnyPath, StoragePath, as_texts, resolve_path
from storage.fs.tables import read_csv_as_text
from storage.workspace.layout import Workspace
from trainables.backbones.model_files import SavedModel
from trainables.inference.model import TrainedModel
from trainables.inference.origin import ModelOrigin

log = logging.getLogger("longtail.select")

SELECTED_FILE = "selected.csv"


@dataclass(frozen=True, kw_only=True)
class SelectOutcome:
    """What `select` chose. `images` counts all that were offered, and `repeats` the skipped copies and frames."""

    images: int
    selected: int
    unknown: int
    already_labelled: int
    repeats: int
    unreadable: int
    output: str
    page: str


def select_images(
    model: AnyPath,
    *images: AnyPath,
    n: int,
    output: AnyPath,
    corrections: AnyPath | Sequence[AnyPath] = (),
    detections: AnyPath | None = None,
    workspace: AnyPath | None = None,
    overrides: Overrides = None,
    address: str | None = None,
    device: str = "auto",
    max_wait: float = DEFAULT_MAX_WAIT,
    force: bool = False,
) -> SelectOutcome:
    """Choose the `n` images that are most worth labelling, and write `selected.csv` and the page.

    The unlabelled images' features stay in the workspace, for the next round.
    """
    arguments = as_texts(images)
    machines = Machines(ComputeOptions(address=address, device=device, max_wait=max_wait))
    if n < 1:
        raise BadInput(f"The number of images to select is at least 1, not {n}.")
    options = reading_options(overrides, detections, as_texts(corrections))
    trained = TrainedModel(str(model))
    classes = _read_classes(trained.saved)
    inputs = [*map(resolve_path, arguments), trained.saved.folder.url, *options.correction_files]
    folder = ReviewFolder(str(output), [SELECTED_FILE], inputs, force)
    found = find_unlabelled_images(arguments, options)
    samples = found.samples.reset_index(drop=True)
    if samples.empty:
        raise BadInput(f"There is no image in {', '.join(arguments)}.")
    origin = trained.origin(workspace)
    opened = Workspace.open(origin.workspace or resolve_path(default_workspace("select")), create=True)

    with logging_to_workspace(opened):
        extractor = trained.extractor(opened.cache, machines.nearest_precision(trained.precision))
        readable = _readable(
            samples.assign(**inspect_unlabelled(sample_names(samples["url"], samples["box"]), opened.cache)),
            arguments,
        )
        is_decided = _is_decided(readable, trained, origin, options.correction_files)
        unlabelled = readable[~is_decided].drop_duplicates("digest", ignore_index=True)
        store_features(extractor, unlabelled, ANYWHERE, machines)
        picks: list[Pick] = []
        repeats = int((~is_decided).sum()) - len(unlabelled)
        if len(unlabelled):
            chooser = ImageChooser(
                trained,
                extractor,
                machines.worker_here(),
                unlabelled,
                origin.labelled,
                min(n, len(unlabelled)),
            )
            unlabelled = unlabelled.join(chooser.summary)
            picks = chooser.choose(classes)
            repeats += chooser.repeats.turned_down
        items = [_item(pick, unlabelled.loc[pick.row], trained.classes) for pick in picks]
        rows = [(item.image, item.candidates[0], item.reason) for item in items]
        origins = found.origins[
            found.origins["image"].isin(unlabelled["url"].iloc[[pick.row for pick in picks]])
        ]
        remember_origins(origins, opened.origins)
        folder.write(
            {SELECTED_FILE: list_with_origins(rows, origins.set_index("image"))},
            Review(
                kind="select",
                items=items,
                classes=trained.classes,
                examples=origin.examples,
                origins=origins.set_index("image"),
            ),
        )
    return SelectOutcome(
        images=len(samples),
        selected=len(picks),
        unknown=sum(pick.cluster is not None for pick in picks),
        already_labelled=int(is_decided.sum()),
        repeats=repeats,
        unreadable=len(samples) - len(readable),
        output=str(folder.path / SELECTED_FILE),
        page=str(folder.page),
    )


def _read_classes(model: SavedModel) -> pd.DataFrame:
    file = model.folder / "classes.csv"
    if not (file.exists() or (model.folder / "MLmodel").exists()):
        raise BadInput(
            f"{model.folder} is no exported model. `longtail fit` and `longtail export` write one."
        )
    if model.classifier() is None:
        raise BadInput(f"{model.folder} does not end in one linear layer, so it has no features to compare.")
    check_files(model.folder, [file.name])
    table = read_csv_as_text(file)
    with file.parsing():
        numbers = table[["train_images", "test_images", "accuracy"]].replace("", np.nan).astype(float)
        return numbers.assign(label=model.classes)


def _readable(samples: pd.DataFrame, arguments: Sequence[str]) -> pd.DataFrame:
    unreadable = samples[samples["problem"] != ""]
    if len(unreadable) == len(samples):
        raise BadInput(
            f"There is no readable image in {', '.join(arguments)}: {unreadable['problem'].iloc[0]}."
        )
    for name, problem in zip(unreadable["image"], unreadable["problem"], strict=True):
        log.warning("Unreadable: %s: %s", name, problem)
    return samples.drop(index=unreadable.index)


def _is_decided(
    unlabelled: pd.DataFrame, model: TrainedModel, origin: ModelOrigin, corrections: Sequence[str]
) -> pd.Series:
    """Mark the images that the collection has or has dropped, or that a correction names."""
    urls = set(origin.dropped)
    for file in map(StoragePath, corrections):
        root = StoragePath(resolve_path(origin.images_root))
        names = read_corrections(file)["image"]
        urls.update(resolve_path(in_moved_project(image, file, root), root.url) for image in names)
    digests = {
        *model.seen_digests(),
        *origin.labelled["digest"],
        *unlabelled["digest"][unlabelled["image"].isin(urls)],
    }
    return unlabelled["digest"].isin(digests)


def _item(pick: Pick, sample: pd.Series, classes: Sequence[str]) -> ReviewItem:
    likeliest = (classes[sample["predicted"]], classes[sample["runner_up"]])
    return ReviewItem(
        image=sample["image"],
        url=sample["image"],
        suggested="" if pick.cluster else likeliest[0],
        candidates=likeliest,
        reason=pick.reason,
        group=f"cluster {pick.cluster}" if pick.cluster else f"class {likeliest[0]}",
    )
