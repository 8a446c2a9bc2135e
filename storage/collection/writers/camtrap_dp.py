"""Camtrap DP 1.0's table of observations, with each marked as made by a machine or by a person."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.wording import counted, name_some
from storage.collection.bursts import parse_times
from storage.collection.detections import Detections
from storage.collection.readers.camtrap_dp import BOX_COLUMNS
from storage.collection.readers.sheets import header_key
from storage.collection.samples import box_shares
from storage.collection.writers.prediction import Prediction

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


def check_times(frames: pd.DataFrame) -> Iterator[str]:
    """Refuse images without a time, which every observation must have. Yield a note if any lacks its zone."""
    timeless = frames["image"][parse_times(frames["time"]).isna()]
    if len(timeless):
        raise BadInput(
            f"Camtrap DP needs the time of every image, and {name_some(timeless, 3)} have none in their EXIF. "
            "Give a Camtrap DP package, or a table with a timestamp column."
        )
    without_zone = int((~frames["time"].str.contains(r"(?:Z|[+-]\d\d:?\d\d)$")).sum())
    if without_zone:
        yield f"The times of {counted(without_zone, 'image')} name no time zone, and are written as if in UTC."


def observations(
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
