"""Predictions as MegaDetector's results, version 1.6, and as Camtrap DP 1.0's table of observations."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.wording import counted, name_some
from storage.collection.bursts import ZONE, describe_unclear_date, parse_times, unclear_date
from storage.collection.detections import USUAL_CATEGORIES, Detections
from storage.collection.readers.camtrap_dp import BOX_COLUMNS
from storage.collection.readers.sheets import header_key
from storage.collection.samples import box_shares

FORMAT_VERSION = "1.6"
WHOLE_FRAME = "0,0,1,1"


# The standard wants every column, in this order.
COLUMNS = [
    *("observationID", "deploymentID", "mediaID", "eventID", "eventStart", "eventEnd", "observationLevel"),
    *("observationType", "cameraSetupType", "scientificName", "count", "lifeStage", "sex", "behavior"),
    *("individualID", "individualPositionRadius", "individualPositionAngle", "individualSpeed", *BOX_COLUMNS),
    *("classificationMethod", "classifiedBy", "classificationTimestamp", "classificationProbability"),
    *("observationTags", "observationComments"),
]
TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
TYPE_BY_NAME = dict.fromkeys(["empty", "blank", "nothing"], "blank")
TYPE_BY_NAME |= {"person": "human", "human": "human", "homosapiens": "human", "vehicle": "vehicle"}


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """The likeliest classes of an image, or of a box in it, from the likeliest down."""

    image: str
    box: str
    burst: str
    labels: tuple[str, ...]
    probabilities: tuple[float, ...]
    # Only under triage
    decision: str | None = None
    held_back: bool = False  # it passed the thresholds, but too many of the others are unknown
    candidates: tuple[str, ...] = ()
    rank: str = ""
    taxon: str = ""
    # Only in a tally, where `labels` has the final label, if there is one
    decided_by: str | None = None


def megadetector_json(
    predictions: Sequence[Prediction],
    unreadable: Mapping[str, str],
    detections: Detections | None,
    classes: Sequence[str],
    classifier: str,
) -> str:
    """Add classifications to the detector's own file. Without one, each sample becomes an animal's detection."""
    category_of = {label: str(number) for number, label in enumerate(classes)}
    # What each box's detection gains, by image and box
    classifications: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    for prediction in predictions:
        ranked = zip(prediction.labels, prediction.probabilities, strict=True)
        keys: dict[str, Any] = {"classifications": [[category_of[label], share] for label, share in ranked]}
        if prediction.decision:
            keys |= {"decision": prediction.decision, "candidates": list(prediction.candidates)}
        if prediction.decided_by:
            keys["decided_by"] = prediction.decided_by
        classifications[prediction.image][prediction.box] = keys
    document = (
        _classify_detections(detections, classifications) if detections else _own(classifications, unreadable)
    )
    document["info"] = (document.get("info") or {}) | {
        "format_version": FORMAT_VERSION,
        "classifier": classifier,
    }
    document["classification_categories"] = {category: label for label, category in category_of.items()}
    return json.dumps(document, indent=1) + "\n"


def _classify_detections(
    detections: Detections, classifications: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Replace any earlier classifier's results, whose category numbers would now mean other classes."""
    document: dict[str, Any] = dict(detections.document, detection_categories=detections.categories)
    document.pop("classification_category_descriptions", None)
    for entry in document["images"]:
        if entry.setdefault("detections", None) is None:
            entry["failure"] = entry.get("failure") or "The detector gave no result"
        for detection in entry["detections"] or []:
            for key in ("classifications", "decision", "candidates", "decided_by"):
                detection.pop(key, None)
            detection.update(category=str(detection["category"]), conf=float(detection["conf"]))
    for image, by_box in classifications.items():
        for box, detection in detections.animals(image):
            if box in by_box:
                detection.update(by_box[box])
    return document


def _own(classifications: Mapping[str, Mapping[str, Any]], unreadable: Mapping[str, str]) -> dict[str, Any]:
    images: list[dict[str, Any]] = []
    for image, by_box in classifications.items():
        found = [
            {"category": "1", "conf": 1.0, "bbox": box_shares(box or WHOLE_FRAME), **keys}
            for box, keys in by_box.items()
        ]
        images.append({"file": image, "detections": found})
    images += [
        {"file": image, "failure": problem, "detections": None} for image, problem in unreadable.items()
    ]
    return {"info": {"detector": "none"}, "detection_categories": USUAL_CATEGORIES, "images": images}


def check_times(frames: pd.DataFrame) -> Iterator[str]:
    """Refuse images without a time, which every observation must have. Yield a note if any lacks its zone."""
    timeless = frames["image"][parse_times(frames["time"]).isna()]
    if len(timeless):
        raise BadInput(
            f"Camtrap DP needs the time of every image, and {name_some(timeless, 3)} have none in their EXIF. "
            "Give a Camtrap DP package, or a table with a timestamp column."
        )
    if example := unclear_date(frames["time"]):
        raise BadInput(f"Camtrap DP needs the time of every image. {describe_unclear_date(example)}")
    without_zone = int((~frames["time"].str.contains(ZONE)).sum())
    if without_zone:
        yield f"The times of {counted(without_zone, 'image')} name no time zone, and are written as if in UTC."


def camtrap_dp_observations(
    predictions: Sequence[Prediction], frames: pd.DataFrame, detections: Detections | None, classifier: str
) -> pd.DataFrame:
    """Make an observation for each prediction, and one for each frame that has none."""
    rows = [_observe(prediction) for prediction in predictions]
    classified = {prediction.image for prediction in predictions}
    for image in frames["image"]:
        if image not in classified:
            kinds = detections.kinds_seen(image) if detections else None
            types = (
                ["unclassified"]
                if kinds is None
                else [TYPE_BY_NAME.get(kind, "unclassified") for kind in kinds]
            )
            rows += [{"image": image, "observationType": name} for name in types or ["blank"]]
    table = pd.DataFrame(rows)
    frame = frames.set_index("image").loc[table["image"]].reset_index()
    media_ids = frame["media_id"].where(frame["media_id"] != "", frame["image"])
    times = parse_times(frame["time"]).dt.strftime(TIME_FORMAT)
    table = table.assign(
        observationID=media_ids + "_longtail_" + (media_ids.groupby(media_ids).cumcount() + 1).astype(str),
        deploymentID=frame["camera"],
        mediaID=media_ids,
        eventID=frame["burst"],
        eventStart=times,
        eventEnd=times,
        observationLevel="media",
        classificationMethod="machine",
        classifiedBy=classifier,
        classificationTimestamp=datetime.now(UTC).strftime(TIME_FORMAT),
    )
    is_persons = table.get("by_person", pd.Series(False, table.index)).eq(True)
    table.loc[is_persons, ["classificationMethod", "classifiedBy"]] = ["human", ""]
    return table.reindex(columns=COLUMNS).astype({"count": "Int64"})


def _observe(prediction: Prediction) -> dict[str, Any]:
    row: dict[str, Any] = {
        "image": prediction.image,
        "observationType": "unclassified",
        "by_person": prediction.decided_by == "person",
    }
    if prediction.labels:
        row["observationType"] = TYPE_BY_NAME.get(header_key(prediction.labels[0]), "animal")
        row["scientificName"] = prediction.labels[0] if row["observationType"] == "animal" else None
        row["classificationProbability"] = None if row["by_person"] else prediction.probabilities[0]
    if prediction.decision:
        tags = {"decision": prediction.decision, prediction.rank: prediction.taxon}
        row["observationTags"] = " | ".join(f"{key}:{value}" for key, value in tags.items() if value)
    if prediction.box:
        row |= dict(zip(BOX_COLUMNS, box_shares(prediction.box), strict=True), count=1)
    return row
