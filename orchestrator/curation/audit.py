"""A collection's audit as tables: its doubtful labels, its copies, and its classes that look like one."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from orchestrator.curation.label_doubt import doubt_labels, twin_classes
from storage.collection.corrections import CONFIRMED
from storage.collection.duplicates import connected_sets

LABEL_COLUMNS = ["image", "label", "suggested", "score", "flagged"]


@dataclass(frozen=True, kw_only=True)
class Audit:
    """`labels` has each image's `digest` and its probability of being `wrong` too, and the most doubtful first."""

    labels: pd.DataFrame
    estimated_wrong: int
    duplicates: pd.DataFrame
    similar_classes: pd.DataFrame

    @property
    def best_examples(self) -> pd.DataFrame:
        """The images that are not flagged, the least doubtful first."""
        return self.labels[~self.labels["flagged"]][::-1]


def audit_labels(table: pd.DataFrame, unit: np.ndarray, duplicates: pd.DataFrame) -> Audit:
    """Judge the labels of a collection of two classes or more."""
    targets, classes = pd.factorize(table["label"], sort=True)
    doubts, noise = doubt_labels(unit, targets, _scenes(table, duplicates))
    labels = table[["image", "label", "digest"]].assign(
        suggested=classes[doubts.rivals], score=doubts.scores.round(4), wrong=noise.probabilities
    )
    is_confirmed = (
        table.get("correction", pd.Series("", table.index)) == CONFIRMED
    )  # someone has kept these labels
    estimated_wrong = max(0, noise.wrong - round(labels["wrong"][is_confirmed].sum()))
    labels["wrong"] = labels["wrong"].mask(is_confirmed, 0)
    labels["flagged"] = labels["wrong"] > 0.5
    return Audit(
        labels=labels.sort_values("score", ascending=False, kind="stable"),
        estimated_wrong=estimated_wrong,
        duplicates=duplicates,
        similar_classes=twin_classes(doubts, targets, classes.to_numpy()),
    )


def _scenes(table: pd.DataFrame, duplicates: pd.DataFrame) -> np.ndarray:
    """Give one number to the images that are copies of one another, or are in one burst."""
    links = duplicates[["image", "other"]].to_numpy().tolist()
    if "burst" in table:
        in_burst = table[table["burst"] != ""]
        links += zip(in_burst["image"], in_burst.groupby("burst")["image"].transform("first"), strict=True)
    first_of = connected_sets(links)
    scenes, _ = pd.factorize(table["image"].map(lambda image: first_of.get(image, image)))
    return scenes
