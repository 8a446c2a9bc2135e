"""How doubtful each label is, and which pairs of classes look like one.

An image is scored against whitened class means that leave it out, together with its copies and its burst.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from orchestrator.curation.label_noise import NoiseModel
from search_spaces.related.embeddings import unit_rows
from storage.workspace.scores import LazyScores, Rows, blocks_of_rows

SHRINKAGE = 0.7
# How much of a typical image is its class, for each part that is its own. A mean of few images is noisy by this.
SIGNAL_OVER_NOISE = 3.0
# Each round leaves the labels that the last one doubted out of the means, where they would mislead a rare class.
ROUNDS = 3
# Looking unlike its own class counts for more against an image than looking like another.
RIVAL_WEIGHT = 0.7
# An image that is alone in its class has nothing to be compared with, and gets this share of the usual likeness.
LIKENESS_WHEN_ALONE = 0.8

# Two classes look like one if this share of each has the other as its rival, and is nearly as like it as its own.
TWIN_RIVAL_SHARE = 0.6
TWIN_LIKENESS = 0.9
TWIN_FEWEST_IMAGES = 4


class LabelIssues(NamedTuple):
    """For each image: the likeliest other class, its likeness to that and to its own, and the resulting doubt."""

    rivals: np.ndarray
    rival_likeness: np.ndarray
    own_likeness: np.ndarray
    scores: np.ndarray


class _Likeness(LazyScores):
    """Each image's likeness to each class. A typical image's to its own is 1."""

    def __init__(
        self, unit: np.ndarray, targets: np.ndarray, scenes: np.ndarray, trusted: np.ndarray
    ) -> None:
        self._unit = unit
        self._targets = targets
        class_sums, class_counts = _sums(unit, targets, trusted)
        _, own_scenes = np.unique(scenes * len(class_counts) + targets, return_inverse=True)
        scene_sums, scene_counts = _sums(unit, own_scenes, trusted)
        witnesses = class_counts[targets] - scene_counts[own_scenes]
        own = np.empty(len(targets))
        for rows in blocks_of_rows(unit):
            others = unit_rows(class_sums[targets[rows]] - scene_sums[own_scenes[rows]])
            own[rows] = np.einsum("ij,ij->i", unit[rows], others) / _reliability(witnesses[rows])
        usual = max(float(np.median(own[witnesses > 0])), 0.01) if witnesses.any() else 1.0
        self._own = np.where(witnesses > 0, own / usual, LIKENESS_WHEN_ALONE)
        self._directions = unit_rows(class_sums) / (usual * _reliability(class_counts)[:, None])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self._unit), len(self._directions)

    def __getitem__(self, rows: Rows) -> np.ndarray:
        likeness = self._unit[rows] @ self._directions.T
        likeness[np.arange(len(likeness)), self._targets[rows]] = self._own[rows]
        return likeness

    def doubts(self) -> LabelIssues:
        rivals = np.empty(len(self), int)
        rival_likeness = np.empty(len(self))
        for rows in blocks_of_rows(self):
            likeness = self[rows]
            likeness[np.arange(len(likeness)), self._targets[rows]] = -np.inf
            rivals[rows], rival_likeness[rows] = likeness.argmax(axis=1), likeness.max(axis=1)
        return LabelIssues(rivals, rival_likeness, self._own, RIVAL_WEIGHT * rival_likeness - self._own)


def doubt_labels(unit: np.ndarray, targets: np.ndarray, scenes: np.ndarray) -> tuple[LabelIssues, NoiseModel]:
    """Take centred features of unit length. Images with one number in `scenes` cannot vouch for each other."""
    # The first round does not whiten. Wrong labels would teach it to play down the very difference that shows them.
    likeness = _Likeness(unit, targets, scenes, trusted=np.ones(len(unit), bool))
    for _ in range(ROUNDS - 1):
        scores = likeness.doubts().scores
        trusted = scores <= 0
        # Wrong labels can make a rare class's right ones look wrong too. The least doubtful of each class stays.
        trusted[pd.Series(scores).groupby(targets).idxmin()] = True
        del likeness
        likeness = _Likeness(_whiten(unit, targets, trusted), targets, scenes, trusted)
    return likeness.doubts(), NoiseModel(likeness, targets)


def _sums(rows: np.ndarray, sets: np.ndarray, trusted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Add up and count the trusted rows of each set."""
    members = csr_array((trusted.astype(np.float32), (sets, np.arange(len(sets)))))
    return members @ rows, members.sum(axis=1)


def _whiten(unit: np.ndarray, targets: np.ndarray, trusted: np.ndarray) -> np.ndarray:
    """Play down the directions in which images of one class differ."""
    sums, counts = _sums(unit, targets, trusted)
    residuals = (sums / counts.clip(min=1)[:, None])[targets]
    residuals -= unit
    residuals[~trusted] = 0
    scatter = (residuals.T @ residuals).astype(float)
    del residuals
    shrunk = (1 - SHRINKAGE) * scatter / max(scatter.diagonal().mean(), 1e-8) + SHRINKAGE * np.eye(
        len(scatter)
    )
    return unit_rows(unit @ np.linalg.cholesky(np.linalg.inv(shrunk)).astype(np.float32))


def _reliability(images: np.ndarray) -> np.ndarray:
    """Return the cosine between a class's true mean and that of so many images. Dividing by it is fair to the rare."""
    signal = SIGNAL_OVER_NOISE * images.clip(min=1)
    return np.sqrt(signal / (signal + 1))


def twin_classes(doubts: LabelIssues, targets: np.ndarray, classes: np.ndarray) -> pd.DataFrame:
    """List the pairs of classes that the features cannot tell apart."""
    images = pd.DataFrame(
        {"label": targets, "other": doubts.rivals, "rival": doubts.rival_likeness, "own": doubts.own_likeness}
    )
    by_pair = images.groupby(["label", "other"])
    sides = by_pair.mean().assign(rivalled=by_pair.size()).reset_index()
    sides["images"] = np.bincount(targets)[sides["label"]]
    sides = sides[
        (sides["rivalled"] >= TWIN_RIVAL_SHARE * sides["images"]) & (sides["images"] >= TWIN_FEWEST_IMAGES)
    ]
    pairs = sides.merge(
        sides, left_on=["label", "other"], right_on=["other", "label"], suffixes=("", "_back")
    )
    likeness = (pairs["rival"] + pairs["rival_back"]) / (pairs["own"] + pairs["own_back"]).clip(lower=0.01)
    table = pd.DataFrame(
        {
            "label": classes[pairs["label"]],
            "other": classes[pairs["other"]],
            "images": pairs["images"],
            "other_images": pairs["images_back"],
            "likeness": likeness.round(2),
        }
    )
    is_twin = (pairs["label"] < pairs["other"]) & (likeness >= TWIN_LIKENESS)
    return table[is_twin].sort_values("likeness", ascending=False, kind="stable", ignore_index=True)
