"""Which unlabelled images are most worth labelling: likely members of rare or weak classes, unsure and strange ones."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pandas as pd

from orchestrator.analysis.results.collecting import USUAL_SLOPE, gain_of_an_image, relative_errors
from search_spaces.wording import counted

# An image costs its rank by confidence, over its class's gain to this power. The cheapest goes next.
# At this power, a class with half the labels is preferred about 16 times over.
GAIN_POWER = 8 / 3
FIRST_PLACE = 10
WEAK_ACCURACY = 70.0
# Clusters of images that are like no known class
SMALLEST_CLUSTER = 4
IMAGES_PER_CLUSTER = 2
CLUSTER_SHARE_OF_BUDGET = 0.15
# Images are near if their cosine is this share of what is usual within a class.
RADIUS_SHARE = 0.8
USUAL_COSINE_WITHIN_CLASSES = 0.5


@dataclass(frozen=True, kw_only=True)
class Pick:
    """A row of the unlabelled images. `cluster` counts from 1, for an image that is like no known class."""

    row: int
    reason: str
    cluster: int | None = None


def summarise_scores(scores: np.ndarray) -> pd.DataFrame:
    """Keep of each image's scores only what choosing needs, so that memory does not grow with the classes."""
    two_best = np.argpartition(-scores, 1, axis=1)[:, :2]
    best, second = np.take_along_axis(scores, two_best, axis=1).T
    return pd.DataFrame(
        {
            "predicted": two_best[:, 0],
            "runner_up": two_best[:, 1],
            "margin": best - second,
            "largest_score": best,
        }
    )


def cluster_radius(unit: np.ndarray, labels: pd.Series) -> float:
    """Go by the mean cosine between two labelled images of one class, in the median class."""
    cosines = [
        (np.square(unit[rows].sum(axis=0)).sum() - len(rows)) / (len(rows) * (len(rows) - 1))
        for rows in labels.groupby(labels).indices.values()
        if len(rows) > 1
    ]
    return RADIUS_SHARE * float(np.median(cosines or [USUAL_COSINE_WITHIN_CLASSES]))


def strange_clusters(unit: np.ndarray, radius: float) -> list[np.ndarray]:
    """Gather images around those with most neighbours within a cosine. Each cluster begins with that centre."""
    cosines = unit @ unit.T
    is_near = cosines >= radius
    neighbours = is_near.sum(axis=1)
    is_free = np.ones(len(unit), bool)
    clusters = []
    while len(unit) and neighbours.max() >= SMALLEST_CLUSTER:
        centre = neighbours.argmax()
        members = np.flatnonzero(is_near[centre] & is_free)
        members = members[np.argsort(-cosines[centre, members], kind="stable")]
        # What lies near most of a cluster is the same thing, seen less well.
        taken = is_free & (cosines[members].mean(axis=0) >= 0.75 * radius)
        taken[members] = True
        clusters.append(np.concatenate([members, np.setdiff1d(np.flatnonzero(taken), members)]))
        is_free &= ~taken
        neighbours = np.where(is_free, neighbours - is_near[:, taken].sum(axis=1), 0)
    return clusters


def choose_images(
    unlabelled: pd.DataFrame,
    classes: pd.DataFrame,
    clusters: list[np.ndarray],
    count: int,
    admit: Callable[[int], bool],
) -> list[Pick]:
    """Choose up to `count` rows, the most useful first.

    `unlabelled` is from `summarise_scores`, and `classes` has `label`, `train_images`, `test_images` and `accuracy`.
    `admit` is asked about each row before it is taken, and turns down repeats.
    """
    budget = math.ceil(CLUSTER_SHARE_OF_BUDGET * count) if count > 1 else 0
    strange = list(islice(_from_clusters(clusters, admit), budget))
    others = unlabelled.drop(index=np.concatenate([np.zeros(0, int), *clusters]))
    known = list(islice(_from_classes(others, classes, admit), count - len(strange)))
    # Strange images are spread through the list, so that labelling only its start meets some of them.
    places = [*np.linspace(0, 1, len(known)), *np.linspace(0.05, 0.95, len(strange))]
    picks = known + strange
    return [picks[index] for index in np.argsort(places, kind="stable")]


def _from_clusters(clusters: list[np.ndarray], admit: Callable[[int], bool]) -> Iterator[Pick]:
    for number, members in enumerate(clusters, start=1):
        reason = f"One of {len(members):,} similar images that are like no known class."
        for row in islice(filter(admit, members.tolist()), IMAGES_PER_CLUSTER):
            yield Pick(row=row, reason=reason, cluster=number)


def _from_classes(
    unlabelled: pd.DataFrame, classes: pd.DataFrame, admit: Callable[[int], bool]
) -> Iterator[Pick]:
    by_margin = unlabelled.sort_values("margin", kind="stable").assign(
        place=FIRST_PLACE + np.arange(len(unlabelled))
    )
    queues = {
        predicted: deque(zip(images.index.tolist(), images["place"].tolist(), strict=True))
        for predicted, images in by_margin.groupby("predicted")
    }
    labels = classes["train_images"].to_numpy(float).copy()
    tested = classes["test_images"].to_numpy(float)
    mistakes = tested * (1 - np.nan_to_num(classes["accuracy"].to_numpy(float)) / 100)
    errors = relative_errors(labels, tested, mistakes, USUAL_SLOPE)
    costs = np.full(len(classes), np.inf)

    def update_cost(index: int) -> None:
        queue = queues[index]
        gain = gain_of_an_image(labels[index], errors[index])
        costs[index] = queue[0][1] / gain**GAIN_POWER if queue else np.inf

    for index in queues:
        update_cost(index)
    while np.isfinite(costs.min()):
        index = int(costs.argmin())
        row, place = queues[index].popleft()
        if admit(row):
            labels[index] += 1
            is_unsure = place - FIRST_PLACE < len(unlabelled) / 4
            yield Pick(
                row=row,
                reason=_reason(classes, index, unlabelled.at[row, "runner_up"] if is_unsure else None),
            )
        update_cost(index)


def _reason(classes: pd.DataFrame, index: int, runner_up: int | None) -> str:
    own = classes.iloc[index]
    reason = f"Probably {own['label']}, which has {counted(int(own['train_images']), 'labelled image')}"
    if own["test_images"] >= 3 and own["accuracy"] < WEAK_ACCURACY:
        reason += f" and is recognised only {own['accuracy']:.0f}% of the time"
    if runner_up is not None:
        reason += f". The model hesitates between it and {classes['label'].iloc[runner_up]}"
    return f"{reason}."
