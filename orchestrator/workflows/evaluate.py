"""Top-1 and top-5 error of a model on a collection."""

import logging
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from orchestrator.terminal import progress_bar
from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.annotations import read_annotations
from storage.collection.loading import check_unusable_share
from storage.fs.paths import StoragePath
from trainables.backbones.backbone import LoadedModel
from trainables.backbones.imagenet import SYNSET, match_labels
from trainables.backbones.libraries import open_backbone
from trainables.inference.model_folder import find_model_folder, open_model, seen_digests
from trainables.inference.streaming import score_files

log = logging.getLogger("longtail.evaluate")


@dataclass(frozen=True)
class Errors:
    """A model's errors on some images, in percent."""

    images: int
    top1_error: float
    top5_error: float

    @classmethod
    def of(cls, true_class_ranks: pd.Series) -> "Errors":
        """Count errors from the place, counted from 0, that each image's own class has among its scores."""
        images = len(true_class_ranks)
        top1_error = 100 * int((true_class_ranks >= 1).sum()) / images
        top5_error = 100 * int((true_class_ranks >= 5).sum()) / images
        return cls(images, top1_error, top5_error)


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """`seen` counts the images that trained or chose the model, and `unseen_errors` leaves those out."""

    errors: Errors
    seen: int
    unseen_errors: Errors | None
    excluded: pd.DataFrame


def evaluate_model(
    name: str, source: Source, resize: int | None, crop: int | None, part: str | None
) -> Evaluation:
    """Score each image once, against all of the model's classes. Identical files stay, as benchmarks count them."""
    annotations = read_annotations(source)
    labelled = annotations.table[
        (annotations.table["label"] != "") & (annotations.table["reason"] == "")
    ].drop(columns="reason")
    table = _choose_part(labelled, part).drop_duplicates(["image", "label"])
    model = _with_preprocessing(open_model(name), resize, crop)
    table = _score(model, table.assign(target=_match_targets(table, model.classes)), annotations.root)
    scored = table[table["reason"] == ""]
    check_unusable_share(table, annotations.root, source.max_excluded if len(scored) else 0)
    folder = find_model_folder(name)
    is_seen = scored["digest"].isin(seen_digests(folder) if folder else ())
    unseen_ranks = scored["rank"][~is_seen]
    return Evaluation(
        errors=Errors.of(scored["rank"]),
        seen=int(is_seen.sum()),
        unseen_errors=Errors.of(unseen_ranks) if len(unseen_ranks) else None,
        excluded=table.loc[table["reason"] != "", ["image", "reason"]],
    )


def _match_targets(table: pd.DataFrame, classes: list[str]) -> pd.Series:
    labels = table["label"]
    if not labels.isin(classes).any() and labels.str.isdigit().all():
        # A class number says nothing sure about the class, but a synset in the path does.
        labels = table["image"].str.extract(f"({SYNSET})")[0].fillna(labels)
    return labels.map(match_labels(labels.unique(), classes))


def _score(model: LoadedModel, table: pd.DataFrame, root: StoragePath) -> pd.DataFrame:
    """Add each image's `digest` and the `rank` of its true class, or its `reason` to have none."""
    rows = []
    files = (root / image for image in table["image"])
    with progress_bar("Scoring images") as progress:
        for target, scored in zip(table["target"], score_files(model, files), strict=True):
            rank = -1
            if scored.scores is not None:
                rank = np.argsort(-scored.scores, kind="stable").tolist().index(target)
            rows.append((rank, scored.digest, scored.problem))
            progress(len(rows), len(table))
    return table.join(pd.DataFrame(rows, index=table.index, columns=["rank", "digest", "reason"]))


def _choose_part(table: pd.DataFrame, part: str | None) -> pd.DataFrame:
    if part == "all":
        return table
    parts = table.get("split", pd.Series("", table.index)).str.lower()
    for name in [part] if part else ["test", "val"]:
        is_in_part = parts.str.startswith(name)
        if is_in_part.any():
            log.info("Scoring the collection's %s part. --part chooses another, or all.", name)
            return table[is_in_part]
    if part:
        raise BadInput(f"--part {part}: the collection has no such part.")
    return table


def _with_preprocessing(model: LoadedModel, resize: int | None, crop: int | None) -> LoadedModel:
    backbone = replace(model.backbone, image_size=crop or model.backbone.image_size)
    if resize:
        if resize < backbone.image_size:
            raise BadInput(
                f"--resize {resize} is smaller than the crop of {backbone.image_size} pixels. Lower --crop too."
            )
        # The half pixel keeps size / share from rounding down to one less than --resize.
        backbone = replace(backbone, eval_crop=backbone.image_size / (resize + 0.5))
    if crop:
        open_backbone(backbone).outline()  # refuses a size that the network cannot take
    return replace(model, backbone=backbone)
