"""Boxes for a collection: MegaDetector's, or those of its own annotations. Longtail runs no detector."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.coco import read_json
from storage.collection.readers.sheets import header_key
from storage.collection.samples import EMPTY_FRAME, PERSON_OR_VEHICLE, box_text
from storage.collection.spelling import compared_form
from storage.fs.paths import StoragePath

# Labels that name no animal, by `header_key`
REASON_BY_LABEL = dict.fromkeys(["empty", "blank", "nothing"], EMPTY_FRAME)
REASON_BY_LABEL |= dict.fromkeys(["person", "human", "homosapiens", "vehicle"], PERSON_OR_VEHICLE)
USUAL_CATEGORIES = {"1": "animal", "2": "person", "3": "vehicle"}
MOST_FOLDERS_DROPPED = 12


class Detections:
    """A file in MegaDetector's format, matched to the images of a collection."""

    def __init__(self, file: StoragePath, urls: Mapping[str, str], min_confidence: float) -> None:
        """`urls` says where each image is, since the file's paths may start further up than the images' names."""
        images = list(urls)
        if not file.is_file():
            raise BadInput(f"collection.detections: there is no file {file}.")
        self.document = read_json(file)
        self._file = file
        self._min_confidence = min_confidence
        try:
            self.categories = self.document.get("detection_categories") or USUAL_CATEGORIES
            entries = {entry["file"].replace("\\", "/"): entry for entry in self.document["images"]}
        except (KeyError, TypeError, AttributeError):
            raise BadInput(
                f"{file} is not MegaDetector's JSON: it needs images, each with its file."
            ) from None
        image_at = {url: image for image, url in urls.items()}
        by_name = _match_paths(images, list(entries))
        pairs = by_name or {
            image_at[url]: name for url, name in _match_paths(list(image_at), list(entries)).items()
        }
        self.entries = {image: entries[name] for image, name in pairs.items()}
        if images and not self.entries:
            example = next(iter(entries), "nothing")
            raise BadInput(
                f"{file} names none of the images. It has {example}, where the images have {images[0]}."
            )

    def animals(self, image: str) -> list[tuple[str, dict[str, Any]]]:
        """List an image's confident detections of animals, each with its box as text."""
        try:
            found = [(box_text(detection["bbox"]), detection) for detection in self._confident(image)]
            return [(box, detection) for box, detection in found if box and self._is_animal(detection)]
        except (KeyError, TypeError, ValueError) as error:
            raise BadInput(
                f"{self._file}: a detection of {image} lacks category, conf or bbox ({error})."
            ) from None

    def _confident(self, image: str) -> list[dict[str, Any]]:
        detections = self.entries.get(image, {}).get("detections") or []
        return [detection for detection in detections if detection["conf"] >= self._min_confidence]

    def _is_animal(self, detection: dict[str, Any]) -> bool:
        name = self.categories.get(str(detection["category"]))
        if name is None:
            raise BadInput(
                f"{self._file}: a detection has the category {detection['category']!r}, which detection_categories "
                "does not list."
            )
        return header_key(name) not in REASON_BY_LABEL

    def kinds_seen(self, image: str) -> list[str] | None:
        """Name the categories detected with confidence in an image, or nothing if the detector has no result."""
        if self.entries.get(image, {}).get("detections") is None:
            return None
        return sorted(
            {self.categories.get(str(detection["category"]), "") for detection in self._confident(image)}
        )

    def why_no_animal(self, image: str) -> str:
        """Give the reason to leave out an image that has no animal's box."""
        if image not in self.entries:
            return "not in the detections"
        if self.entries[image].get("detections") is None:
            return "the detector failed on it"
        return PERSON_OR_VEHICLE if self._confident(image) else EMPTY_FRAME


def _match_paths(images: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """Pair paths that start from different folders, by dropping as few first folders as gives the most pairs."""

    def by_tail(paths: Sequence[str], dropped: int) -> dict[str, str]:
        tails = {compared_form(path.split("/", dropped)[-1]): path for path in paths}
        return tails if len(tails) == len(paths) else {}  # a name such as IMG_0001.JPG alone may mean several

    own = by_tail(images, 0)
    theirs = by_tail(names, 0)
    best: dict[str, str] = {}
    for dropped in range(MOST_FOLDERS_DROPPED):
        for left, right in ((own, by_tail(names, dropped)), (by_tail(images, dropped), theirs)):
            pairs = {left[tail]: right[tail] for tail in left.keys() & right.keys()}
            best = max(best, pairs, key=len)
            if len(best) == min(len(images), len(names)):
                return best
    return best


def with_detected_boxes(table: pd.DataFrame, source: Source, root: StoragePath) -> pd.DataFrame:
    """Give each row that has no box of its own a row for each animal detected, or else its reason."""
    assert source.detections
    images = [image for image in table["image"].unique() if image]
    urls = {image: (root / image).url for image in images}
    detections = Detections(StoragePath(source.detections), urls, source.min_confidence)
    boxes_of = {image: list(dict.fromkeys(box for box, _ in detections.animals(image))) for image in images}
    boxes = [
        [own] if own else boxes_of.get(image) or [""]
        for image, own in zip(table["image"], table["box"], strict=True)
    ]
    table = table.assign(box=boxes).explode("box", ignore_index=True).astype({"box": str})
    has_no_animal = (table["box"] == "") & (table["reason"] == "")
    table.loc[has_no_animal, "reason"] = [
        detections.why_no_animal(image) for image in table["image"][has_no_animal]
    ]
    return table


def leave_out_non_animals(table: pd.DataFrame) -> pd.DataFrame:
    """Give a reason to the rows whose label says that the frame is empty, or that the box is a person or a vehicle."""
    reasons = table["label"].map(
        {label: REASON_BY_LABEL.get(header_key(label), "") for label in table["label"].unique()}
    )
    return table.assign(reason=table["reason"].where(table["reason"] != "", reasons))
