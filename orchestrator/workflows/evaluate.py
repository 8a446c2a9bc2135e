"""A model's class-averaged accuracy on a collection, and its top-1 and top-5 error."""

import itertools
import logging
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from orchestrator.analysis.triage.promise import NOT_A_CLASS, PromiseCheck, check_promise
from orchestrator.planning.collection import read_collection
from orchestrator.prediction.expectation import AccuracyEstimator
from orchestrator.prediction.features import CHUNK_SAMPLES, Scorer
from orchestrator.terminal import progress_bar
from search_spaces.config.study import Source, StudySettings
from search_spaces.errors import BadInput
from search_spaces.trials import BackboneSpec
from search_spaces.wording import name_some
from storage.collection.annotations import read_annotations
from storage.collection.loading import check_unusable_share
from storage.fs.outputs import OutputFile
from storage.fs.paths import StoragePath
from storage.fs.tables import csv_text
from storage.runtime import Triage
from trainables.backbones.imagenet import SYNSET, match_labels
from trainables.backbones.libraries import open_backbone
from trainables.inference.model import TrainedModel

log = logging.getLogger("longtail.evaluate")

CLASS_COLUMNS = ["label", "images", "accuracy", "taken_for"]


@dataclass(frozen=True)
class Errors:
    """A model's errors on some images, in percent."""

    images: int
    class_accuracy: float
    top1_error: float
    top5_error: float

    @classmethod
    def of(cls, scored: pd.DataFrame) -> "Errors | None":
        """Count errors from the `rank`, counted from 0, that each image's `target` has among its scores."""
        ranks = scored["rank"]
        if ranks.empty:
            return None
        return cls(
            images=len(ranks),
            class_accuracy=100 * float((ranks == 0).groupby(scored["target"]).mean().mean()),
            top1_error=100 * int((ranks >= 1).sum()) / len(ranks),
            top5_error=100 * int((ranks >= 5).sum()) / len(ranks),
        )


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """`seen` counts the images that trained or chose the model. `unseen_errors` and `triage` leave those out."""

    errors: Errors | None  # None if, under triage, no image is of a class that the model has
    classes: pd.DataFrame  # `label`, `images`, `accuracy`, and the class that it is most often `taken_for`
    triage: PromiseCheck | None
    seen: int
    unseen_errors: Errors | None
    excluded: pd.DataFrame

    @property
    def class_accuracy(self) -> float | None:
        return self.errors.class_accuracy if self.errors else None

    @property
    def top1_error(self) -> float | None:
        return self.errors.top1_error if self.errors else None

    @property
    def top5_error(self) -> float | None:
        return self.errors.top5_error if self.errors else None


def evaluate_model(
    scorer: Scorer,
    source: Source,
    resize: int | None,
    crop: int | None,
    part: str | None,
    with_triage: bool = False,
    output: str | None = None,
    force: bool = False,
) -> Evaluation:
    """Score each image once, against all of the model's classes. Identical files stay, as benchmarks count them."""
    file = OutputFile(output) if output else None
    if file:
        file.check([source.location, *source.correction_files], force)
    annotations = read_annotations(source)
    labelled = annotations.table[
        (annotations.table["label"] != "") & (annotations.table["reason"] == "")
    ].drop(columns="reason")
    table = _choose_part(labelled, part).drop_duplicates(["image", "label"])
    model = scorer.model
    model.backbone = _preprocessing(model, resize, crop)
    triage = Triage(model.thresholds) if with_triage else None
    targets = _targets_or_other(table, model.classes) if triage else _match_targets(table, model.classes)
    table = _score(scorer, table.assign(target=targets), annotations.root, triage)
    scored = table[table["reason"] == ""]
    check_unusable_share(table, annotations.root, source.max_excluded if len(scored) else 0)
    if triage:
        scored = scored.assign(group=_groups_of(scored, source)).astype({"is_candidate": bool})
    is_seen = scored["digest"].isin(model.seen_digests())
    is_of_a_class = scored["target"] != NOT_A_CLASS
    classes = _by_class(scored[is_of_a_class], model.classes)
    if file:
        file.write([csv_text(classes).encode()])
    return Evaluation(
        errors=Errors.of(scored[is_of_a_class]),
        classes=classes,
        triage=check_promise(scored[~is_seen], triage.thresholds) if triage else None,
        seen=int(is_seen.sum()),
        unseen_errors=Errors.of(scored[is_of_a_class & ~is_seen]),
        excluded=table.loc[table["reason"] != "", ["image", "reason"]],
    )


def _groups_of(scored: pd.DataFrame, source: Source) -> pd.Series:
    """Give images the groups that a study would. Identical files are one group, if they have no other."""
    table = read_collection(StudySettings(collection=source)).table
    groups = scored["digest"].map(table.set_index("digest")["group"]).fillna("")
    return groups.mask((groups == "") & scored["digest"].duplicated(keep=False), scored["digest"])


def _by_class(scored: pd.DataFrame, classes: list[str]) -> pd.DataFrame:
    """Make a row for each class that has images, the weakest first."""
    rows = []
    for target, own in scored.groupby("target"):
        mistakes = own["predicted"][own["rank"] > 0]
        taken_for = classes[mistakes.mode().iloc[0]] if len(mistakes) else ""
        rows.append((classes[target], len(own), 100 * (1 - len(mistakes) / len(own)), taken_for))
    table = pd.DataFrame(rows, columns=CLASS_COLUMNS)
    return table.sort_values(["accuracy", "images"], ascending=[True, False], ignore_index=True)


def _match_targets(table: pd.DataFrame, classes: list[str]) -> pd.Series:
    labels = table["label"]
    if not labels.isin(classes).any() and labels.str.isdigit().all():
        # A class number says nothing sure about the class, but a synset in the path does.
        labels = table["image"].str.extract(f"({SYNSET})")[0].fillna(labels)
    return labels.map(match_labels(labels.unique(), classes))


def _targets_or_other(table: pd.DataFrame, classes: list[str]) -> pd.Series:
    """Under triage, images of other classes are no mistake of the user's: they test `unknown`."""
    targets: dict[str, int] = {}
    for label in table["label"].unique():
        with suppress(BadInput):
            targets |= match_labels([label], classes)
    if others := sorted(set(table["label"]) - set(targets)):
        log.warning("Note: the model has no class %s. Their images are counted apart.", name_some(others))
    return table["label"].map(targets).fillna(NOT_A_CLASS).astype(int)


def _score(scorer: Scorer, table: pd.DataFrame, root: StoragePath, triage: Triage | None) -> pd.DataFrame:
    """Add each image's `digest`, the `rank` of its true class and what triage says, or its `reason` to have none."""
    rows = []
    estimator = AccuracyEstimator(scorer.model, triage) if triage else None
    observations = []
    triaged: tuple[list[tuple[str, bool]], ...] = ([], [])
    files = [(root / image).url for image in table["image"]]
    chunks = [files[start : start + CHUNK_SAMPLES] for start in range(0, len(files), CHUNK_SAMPLES)]
    with progress_bar("Scoring images") as progress, closing(scorer.score(chunks)) as scored_chunks:
        for scored, target in zip(itertools.chain.from_iterable(scored_chunks), table["target"], strict=True):
            row = {
                "rank": -1,
                "predicted": -1 if scored.scores is None else int(scored.scores.argmax()),
                "digest": scored.digest,
                "reason": scored.problem,
            }
            if scored.scores is not None and target != NOT_A_CLASS:
                row["rank"] = np.argsort(-scored.scores, kind="stable").tolist().index(target)
            if scored.scores is not None and estimator:
                observations += estimator.observe([scored])
                for each, own in zip(estimator.triages, triaged, strict=False):
                    (image,) = each.apply(scored.scores[None])
                    own.append((image.decision, target in image.candidates))
            rows.append(row)
            progress(len(rows), len(table))
    table = table.join(pd.DataFrame(rows, index=table.index))
    if not estimator:
        return table
    decided = triaged[estimator.estimate(observations).are_related]
    return table.join(pd.DataFrame(decided, table.index[table["reason"] == ""], ["decision", "is_candidate"]))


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


def _preprocessing(model: TrainedModel, resize: int | None, crop: int | None) -> BackboneSpec:
    """Measure a model of Longtail's as `predict` uses it. Benchmarks' protocols decode every JPEG in full."""
    if model.folder and not (resize or crop):
        return model.backbone
    backbone = replace(model.backbone, image_size=crop or model.backbone.image_size, decode="full")
    if resize:
        if resize < backbone.image_size:
            raise BadInput(
                f"--resize {resize} is smaller than the crop of {backbone.image_size} pixels. Lower --crop too."
            )
        # The half pixel keeps size / share from rounding down to one less than --resize.
        backbone = replace(backbone, eval_crop=backbone.image_size / (resize + 0.5))
    if crop:
        open_backbone(backbone).meta_model()  # refuses a size that the network cannot take
    return backbone
