"""The end of the loop: the final label of every predicted image, and how many of each class there are."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from orchestrator.analysis.triage.counts import Precision, estimate_counts, mark_sample, measure_precision
from orchestrator.curation.class_folders import sort_into_folders
from orchestrator.curation.decisions import disputed_items, read_decisions
from orchestrator.curation.review_folder import ReviewFolder
from orchestrator.curation.review_page import Review
from orchestrator.prediction.predictions_file import PredictionsFile
from orchestrator.prediction.predictor import BOX_COLUMNS
from search_spaces.errors import BadInput
from search_spaces.wording import counted
from storage.collection.camera_trap_formats import (
    Prediction,
    camtrap_dp_observations,
    check_times,
    megadetector_json,
)
from storage.collection.detections import Detections
from storage.collection.disagreements import describe_disagreements, find_disagreements
from storage.fs.paths import AnyPath, StoragePath, as_texts, resolve_path
from storage.fs.tables import xlsx_bytes
from storage.runtime import ACCEPT

log = logging.getLogger("longtail.tally")

MODEL, PERSON, NOBODY = "model", "person", "nobody"
FILE_OF_FORMAT = {
    "csv": None,
    "xlsx": "tally.xlsx",
    "megadetector": "labels.json",
    "camtrap-dp": "observations.csv",
}
OWN_FILES = ("labels.csv", "counts.csv", *filter(None, FILE_OF_FORMAT.values()))
CLASS_FOLDERS = "by-class"
CLASSIFIER_NAME = "Longtail"
# A sample confirms the target precision if it reaches the promise, and its interval ends at most so many points below.
LEEWAY = 7


@dataclass(frozen=True, kw_only=True)
class TallyOutcome:
    """How many images the model, a person and nobody decided. The precision is that of the accepted ones."""

    images: int
    by_model: int
    by_person: int
    undecided: int
    disputed: int
    sampled: int
    precision: float | None
    precision_low: float | None
    precision_high: float | None
    counts: tuple[dict[str, object], ...]
    output: str
    summary: tuple[str, ...]


def tally_predictions(
    predictions: AnyPath,
    output: AnyPath,
    *,
    corrections: AnyPath | Sequence[AnyPath] = (),
    folders: bool = False,
    copy: bool = False,
    output_format: str = "csv",
    images: AnyPath | None = None,
    force: bool = False,
) -> TallyOutcome:
    """Write `labels.csv` and `counts.csv`, from a file of predictions and the decisions of its review."""
    if output_format not in FILE_OF_FORMAT:
        raise BadInput(f"The format is one of {', '.join(FILE_OF_FORMAT)}, not {output_format!r}.")
    files = [resolve_path(file) for file in as_texts(corrections)]
    folder = ReviewFolder(str(output), OWN_FILES, [resolve_path(predictions), *files], force)
    predicted = PredictionsFile(predictions, images)
    decisions = read_decisions(predicted.table, predicted.root, files)
    rows = predicted.table.rename(columns={"predicted_2": "rival"})
    rows["burst"] = rows["burst"].where(
        rows["burst"] != "", rows["image"].map(predicted.frames.set_index("image")["burst"])
    )
    rows["event"] = rows["burst"].where(rows["burst"] != "", rows["image"])
    rows["checked"] = (
        rows["sample"].map({decision.image: decision.label for decision in decisions}).astype(str)
    )
    rows["in_sample"] = mark_sample(rows, rows["checked"].notna())

    precision = measure_precision(rows[rows["stratum"] == ACCEPT])
    stands, verdict = _predictions_that_stand(rows, precision, predicted.promise)
    rows["decided_by"] = np.select([rows["checked"].notna(), stands], [PERSON, MODEL], NOBODY)
    rows["label"] = rows["checked"].fillna(rows["predicted"].where(stands, "")).astype(str)
    counts = _count(rows)
    box_columns = BOX_COLUMNS if (rows["box"] != "").any() else []
    labels = rows[["image", "label", "decided_by", *box_columns]].join(predicted.origins())
    outputs: dict[str, pd.DataFrame | str | bytes] = {"labels.csv": labels, "counts.csv": counts}
    if name := FILE_OF_FORMAT[output_format]:
        outputs[name] = (
            xlsx_bytes({"counts": counts, "labels": labels})
            if output_format == "xlsx"
            else _for_camera_traps(output_format, rows, predicted)
        )

    disputed = find_disagreements(decisions)
    page = None
    summary = [verdict]
    if disputed:
        urls = dict(zip(rows["sample"], predicted.whole_paths(rows["sample"]), strict=True))
        page = Review(
            kind="review", items=disputed_items(disputed, urls.__getitem__), classes=counts["label"].tolist()
        )
        summary.append(
            f"{describe_disagreements(disputed)} Settle them on {folder.page}, and give that file last."
        )
    if folders or copy:
        located = rows.assign(url=predicted.whole_paths(rows["image"]))
        assert predicted.root
        sort_into_folders(located, predicted.root, folder.path / CLASS_FOLDERS, copy, force)
    folder.write(outputs, page)

    deciders = rows["decided_by"].value_counts()
    return TallyOutcome(
        images=len(rows),
        by_model=int(deciders.get(MODEL, 0)),
        by_person=int(deciders.get(PERSON, 0)),
        undecided=int(deciders.get(NOBODY, 0)),
        disputed=len(disputed),
        sampled=precision.checked if precision else 0,
        precision=precision.value if precision else None,
        precision_low=precision.low if precision else None,
        precision_high=precision.high if precision else None,
        counts=tuple(counts.to_dict("records")),
        output=str(folder.path),
        summary=tuple(summary),
    )


def _predictions_that_stand(
    rows: pd.DataFrame, precision: Precision | None, promised: float
) -> tuple[pd.Series, str]:
    """Mark the predictions that become labels unless a person has decided, and say why."""
    is_sure = rows["stratum"] == ACCEPT
    held_back = counted(int(rows["held_back"].sum()), "prediction")
    if not is_sure.any():
        return is_sure, "The model accepted no prediction."
    if precision is None:
        text = "No sample of the accepted predictions has been checked, so their precision is not known."
        return is_sure & ~rows["held_back"], text
    text = (
        f"The accepted predictions are {precision.value:.1f}% right (95% interval {precision.low:.1f} to "
        f"{precision.high:.1f}), by a sample of {precision.checked:,}."
    )
    if rows["held_back"].any():
        if precision.value >= promised and precision.low >= promised - LEEWAY:
            return (
                is_sure,
                f"{text} The sample confirms the target precision, so the {held_back} that it held back are accepted.",
            )
        return is_sure & ~rows["held_back"], (
            f"{text} That does not show the promised {promised:g}%, so the {held_back} stay held back. "
            "`longtail review` with a larger --sample shows more of them."
        )
    if precision.high >= promised:
        return is_sure, text
    is_mistake = is_sure & rows["in_sample"] & (rows["checked"] != rows["predicted"])
    return is_sure & ~rows["predicted"].isin(rows["predicted"][is_mistake]), (
        f"{text} That breaks the promise of {promised:g}%, so the classes in which it found a mistake are not "
        "accepted. `longtail review` with a larger --sample shows more of them."
    )


def _count(rows: pd.DataFrame) -> pd.DataFrame:
    counts = estimate_counts(rows)
    counts.insert(0, "images", rows["label"].value_counts().reindex(counts.index, fill_value=0))
    if (rows["burst"] != "").any():
        counts["events"] = rows.groupby("label")["event"].nunique().reindex(counts.index, fill_value=0)
    counts = counts[counts.index.isin(rows["predicted"]) | (counts["estimate_high"] > 0)]
    return counts.rename_axis("label").reset_index().sort_values("estimate", ascending=False, kind="stable")


def _for_camera_traps(
    output_format: str, rows: pd.DataFrame, predicted: PredictionsFile
) -> pd.DataFrame | str:
    inputs = predicted.options
    frames = predicted.all_frames()
    detections = None
    if inputs.detections:
        urls = dict(zip(frames["image"], frames["url"], strict=True))
        detections = Detections(StoragePath(inputs.detections), urls, inputs.min_confidence)
    final = []
    for row in rows.itertuples():
        undecided = Prediction(
            image=row.image,
            box=row.box,
            burst=row.burst,
            labels=(),
            probabilities=(),
            decided_by=row.decided_by,
        )
        probability = float(row.probability or 1) if row.decided_by == MODEL else 1.0
        final.append(
            replace(undecided, labels=(row.label,), probabilities=(probability,)) if row.label else undecided
        )
    if output_format == "megadetector":
        classes = sorted(set(rows["label"]) - {""})
        return megadetector_json(final, {}, detections, classes, CLASSIFIER_NAME)
    for note in check_times(frames):
        log.warning("Note: %s", note)
    return camtrap_dp_observations(final, frames, detections, CLASSIFIER_NAME)
