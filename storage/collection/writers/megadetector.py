"""MegaDetector's results format, version 1.6, which Timelapse and AddaxAI open."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from storage.collection.detections import USUAL_CATEGORIES, Detections
from storage.collection.samples import box_shares
from storage.collection.writers.prediction import Prediction

FORMAT_VERSION = "1.6"
WHOLE_FRAME = "0,0,1,1"


def results_json(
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
