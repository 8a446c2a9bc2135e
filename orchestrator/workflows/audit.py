"""Auditing a collection: its doubtful labels, its copies, and a page to correct them on."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd

from orchestrator.curation.audit import LABEL_COLUMNS, Audit, audit_labels
from orchestrator.curation.copies import find_copies
from orchestrator.curation.review_folder import ReviewFolder
from orchestrator.curation.review_page import Review, ReviewItem
from orchestrator.execution.capacity import DEFAULT_MAX_WAIT, ComputeOptions
from orchestrator.execution.machines import Machines
from orchestrator.fitting.options import gather_options
from orchestrator.fitting.resources import check_memory_and_disk
from orchestrator.fitting.study import design_fit
from orchestrator.logs import logging_to_workspace
from orchestrator.planning.dataframes import CollectionLike, as_file
from orchestrator.planning.inputs import InputResolver
from orchestrator.planning.loading import Overrides
from orchestrator.planning.related import regroup_by_features
from orchestrator.prediction.related import backbone_features
from orchestrator.terminal import progress_bar
from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from search_spaces.related.embeddings import unit_rows
from search_spaces.wording import counted
from storage.collection.loading import Collection
from storage.fs.paths import AnyPath
from storage.workspace.examples import Examples
from storage.workspace.layout import Workspace
from storage.workspace.study_folder import StudyFolder

log = logging.getLogger("longtail.audit")

TABLE_NAMES = ("labels.csv", "duplicates.csv", "similar_classes.csv")
# The page goes on while a label is this likely to be wrong, and then a little, to show that the wrong ones run out.
WORTH_A_LOOK = 0.05
FURTHER_SHOWN = 20
MOST_PAIRS_NAMED = 3


@dataclass(frozen=True, kw_only=True)
class AuditOutcome:
    """What `audit` found. `duplicates` counts pairs, and so do the two fields after it."""

    images: int
    classes: int
    flagged: int
    estimated_wrong: int
    duplicates: int
    duplicates_with_two_labels: int
    duplicates_across_split: int | None  # None if the collection has no split of its own
    similar_classes: tuple[tuple[str, str], ...]
    output: str
    page: str
    summary: tuple[str, ...]


def audit_collection(
    collection: CollectionLike,
    output: AnyPath,
    *,
    model: AnyPath | None = None,
    corrections: AnyPath | Sequence[AnyPath] = (),
    workspace: AnyPath | None = None,
    overrides: Overrides = None,
    address: str | None = None,
    device: str = "auto",
    max_wait: float = DEFAULT_MAX_WAIT,
    force: bool = False,
) -> AuditOutcome:
    """Audit a collection with the backbone and in the workspace that `fit` would use, so that they share features."""
    machines = Machines(ComputeOptions(address=address, device=device, max_wait=max_wait))
    collection, workspace = as_file(collection, workspace, overrides)
    options = gather_options(collection, model, corrections, workspace, overrides)
    design, labelled = design_fit(options, machines.has_gpus())
    study = design.study()
    source = study.collection
    inputs = [source.path, source.train, source.val, source.test, source.taxonomy, *source.correction_files]
    folder = ReviewFolder(str(output), TABLE_NAMES, inputs, force)
    opened = Workspace.open(study.workspace, create=True)
    with logging_to_workspace(opened):
        labelled, audit = audit_study(study, labelled, opened, machines)
        for note in labelled.notes:
            log.warning("Note: %s", note)
        tables = [audit.labels[LABEL_COLUMNS], audit.duplicates, audit.similar_classes]
        folder.write(dict(zip(TABLE_NAMES, tables, strict=True)), _review(labelled, audit, opened))
    return _describe(audit, folder)


def audit_study(
    study: Study, collection: Collection, workspace: Workspace, machines: Machines, thorough: bool = True
) -> tuple[Collection, Audit]:
    """Settle a collection's groups and audit it, by the features of the backbone of a study's first cell."""
    if collection.table["label"].nunique() < 2:
        raise BadInput(f"{study.collection.location} has one class, and a model needs two.")
    backbone = InputResolver(
        study.folder, StudyFolder.of(study).resolved_inputs(), pixel_range=collection.pixel_range
    ).backbone(study.points[0].settings)
    check_memory_and_disk(collection.table, backbone, workspace)
    embeddings = backbone_features(backbone, collection.table, collection.root, workspace, machines)
    if collection.metadata and backbone.weights != "random":
        collection = regroup_by_features(collection, embeddings, study, workspace)
    unit = unit_rows(embeddings.layers[-1], centre=embeddings.layers[-1].mean(axis=0))
    del embeddings
    with progress_bar("Comparing similar images") as progress:
        duplicates = find_copies(collection, unit, workspace.cache, thorough, progress)
    return collection, audit_labels(collection.table, unit, duplicates)


def _review(collection: Collection, audit: Audit, workspace: Workspace) -> Review:
    """Show the flagged images, then the other copies under two labels, then the next most doubtful."""
    labels = audit.labels.assign(url=[(collection.root / image).url for image in audit.labels["image"]])
    label_of = dict(zip(collection.identical["image"], collection.identical["label"], strict=True))
    label_of |= dict(zip(labels["image"], labels["label"], strict=True))
    conflicts = audit.duplicates[~audit.duplicates["same_label"]]
    flagged_images = set(labels["image"][labels["flagged"]])
    table = collection.table
    decided = set(table["image"][table["correction"] != ""]) if "correction" in table else set()
    copies = [
        ReviewItem(
            image=image,
            url=(collection.root / image).url,
            label=label_of[image],
            candidates=(label_of[other],),
            reason=f"It is a copy of {other}, which has another label.",
            group=f"copy {pair[0]}",
        )
        for pair in zip(conflicts["image"], conflicts["other"], strict=True)
        for image, other in (pair, pair[::-1])
        if other not in flagged_images and image not in decided  # a label that looks wrong is no suggestion
    ]
    unflagged = labels[~labels["flagged"] & ~labels["image"].isin(decided)]
    unflagged = unflagged.sort_values("wrong", ascending=False, kind="stable")
    items: dict[str, ReviewItem] = {}
    for item in (
        *_label_items(labels[labels["flagged"]]),
        *copies,
        *_label_items(unflagged[: (unflagged["wrong"] >= WORTH_A_LOOK).sum() + FURTHER_SHOWN]),
    ):
        items.setdefault(item.image, item)
    return Review(
        kind="audit",
        items=list(items.values()),
        classes=sorted(set(label_of.values())),
        examples=Examples(audit.best_examples, collection.root, workspace),
    )


def _label_items(labels: pd.DataFrame) -> Iterator[ReviewItem]:
    for row in labels.itertuples():
        flagged = f"It looks more like {row.suggested} than like the other images of {row.label}."
        yield ReviewItem(
            image=row.image,
            url=row.url,
            label=row.label,
            suggested=row.suggested if row.flagged else row.label,
            candidates=(row.suggested,),
            reason=flagged
            if row.flagged
            else "Not flagged, and probably right. It is among the next most doubtful.",
            group=f"{row.flagged}\n{row.label}\n{row.suggested}",
        )


def _describe(audit: Audit, folder: ReviewFolder) -> AuditOutcome:
    duplicates = audit.duplicates
    flagged = int(audit.labels["flagged"].sum())
    two_labels = int((~duplicates["same_label"]).sum())
    across_split = int((~duplicates["same_split"]).sum()) if "same_split" in duplicates else None
    similar_classes = tuple(zip(audit.similar_classes["label"], audit.similar_classes["other"], strict=True))
    copies = f"Pairs of copies: {len(duplicates):,}"
    if len(duplicates):
        copies += f", of which {two_labels:,} under two labels"
        copies += "" if across_split is None else f" and {across_split:,} across the collection's own split"
    summary = [
        f"Labels that look wrong: {flagged:,} of {len(audit.labels):,}.",
        f"In all, about {audit.estimated_wrong:,} are estimated to be wrong.",
        f"{copies}.",
    ]
    if similar_classes:
        named = "; ".join(f"{label!r} and {other!r}" for label, other in similar_classes[:MOST_PAIRS_NAMED])
        summary.append(
            f"Classes that look like one under two names: {counted(len(similar_classes), 'pair')}, such as {named}."
        )
    return AuditOutcome(
        images=len(audit.labels),
        classes=int(audit.labels["label"].nunique()),
        flagged=flagged,
        estimated_wrong=audit.estimated_wrong,
        duplicates=len(duplicates),
        duplicates_with_two_labels=two_labels,
        duplicates_across_split=across_split,
        similar_classes=similar_classes,
        output=str(folder.path),
        page=str(folder.page),
        summary=tuple(summary),
    )
