"""Classes that fall into tight clusters, as shots of one scene and views of one thing do.

With a class's mean taken away, independent images are about as like their nearest neighbour as they are unlike their
farthest. Relatives add only to the likeness. So the far side is the null, whatever made the vectors.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from search_spaces.related.counting import group_numbers
from search_spaces.related.embeddings import (
    IMAGES_TESTED,
    Embeddings,
    class_numbers,
    classes_to_test,
    unit_rows,
    within_class,
)
from search_spaces.related.groups import connected
from search_spaces.related.neighbours import nearest_neighbours

SMALLEST_CLASS = 6
# Large clusters show among a few images of a class, and small ones only among all. Each scale is how many images
# are looked at together, and the rank of the neighbour that the nearest must stand out from.
SCALES = ((30, 15), (None, 10))
# By how much, in cosines. Thumbnails of plain things are often alike by chance, so they need more.
LEAST_LEAD_IN_FEATURES = 0.4
LEAST_LEAD_IN_PIXELS = 0.6
# The share of the images that must have such a neighbour. Independent ones reach about half of it.
LEAST_SHARE = 0.18
# Two clusters are one if their images' mean squared distance is under this share of that within a class.
CLUSTER_DISTANCE = 0.9
# Added to that share if the two are of different classes
DISTANCE_BETWEEN_CLASSES = 0.2
NEIGHBOURS = 3
# A class with no more images may well be all one scene, so its own spread is no measure.
LARGEST_RARE_CLASS = 12


def _means(values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Average the rows that have each number."""
    from scipy.sparse import csr_array

    shares = (1 / np.bincount(numbers)[numbers]).astype(values.dtype)
    return np.asarray(csr_array((shares, (numbers, np.arange(len(numbers))))) @ values)


def is_clustered(classes: list[np.ndarray], names: pd.Series, embeddings: Embeddings) -> bool:
    """Say whether many of the present groups have a neighbour that stands out."""
    numbers = group_numbers(names)
    least_lead = LEAST_LEAD_IN_FEATURES if embeddings.are_features else LEAST_LEAD_IN_PIXELS
    leads: list[list[np.ndarray]] = [[] for _ in SCALES]
    for rows, quota in classes_to_test(classes, SMALLEST_CLASS):
        vectors = _means(embeddings.of(rows), pd.factorize(numbers[rows])[0])
        if len(vectors) < SMALLEST_CLASS:
            continue
        for found, (together, rank) in zip(leads, SCALES, strict=True):
            samples = np.array_split(vectors, -(-len(vectors) // together) if together else 1)
            found += [_leads(sample, quota, rank) for sample in samples[: quota // len(samples[0]) + 1]]
    return any(found and _are_many(np.concatenate(found), least_lead) for found in leads)


def _leads(vectors: np.ndarray, quota: int, rank: int) -> np.ndarray:
    """Measure how far each nearest neighbour stands out, less how far the farthest does."""
    unit = within_class(vectors)
    cosines = unit[:quota] @ unit.T
    np.fill_diagonal(cosines, np.inf)
    rank = min(rank, len(unit) // 2)
    rising = np.partition(cosines, [0, rank - 1, -rank - 1, -2], axis=1)
    return (rising[:, -2] - rising[:, -rank - 1]) - (rising[:, rank - 1] - rising[:, 0])


def _are_many(leads: np.ndarray, least_lead: float) -> bool:
    """Count the leads, less those that chance gave the other way. Among few images, ask for three standard errors."""
    share = (leads > least_lead).mean() - (leads < -least_lead).mean()
    usual = LEAST_SHARE / 2
    return bool(share >= max(LEAST_SHARE, usual + 3 * np.sqrt(2 * usual / len(leads))))


def scaled_to_classes(classes: list[np.ndarray], embeddings: Embeddings) -> np.ndarray:
    """Return all the vectors, scaled so that half the squared distance between two of one class is about 1.

    A class that is far tighter than the others stays so, and comes out as one cluster.
    """
    vectors = np.empty((sum(map(len, classes)), embeddings.of(classes[0][:1]).shape[1]), np.float32)
    for rows in classes:
        vectors[rows] = embeddings.of(rows)
    spreads = np.array([vectors[rows].var(axis=0).sum() for rows in classes])
    usual = max(np.average(spreads, weights=list(map(len, classes))), 1e-12)
    vectors -= vectors.mean(axis=0)
    for rows, spread in zip(classes, spreads, strict=True):
        own = spread if len(rows) > LARGEST_RARE_CLASS and spread > usual / 4 else usual
        mean = vectors[rows].mean(axis=0)
        vectors[rows] = mean / usual**0.5 + (vectors[rows] - mean) / own**0.5
    return vectors


class _Clusters(NamedTuple):
    """Each cluster's first row and that row's class, its mean vector, and the mean of its vectors' squared lengths."""

    rows: np.ndarray
    labels: np.ndarray
    means: np.ndarray
    squares: np.ndarray

    def joined(self, numbers: np.ndarray) -> "_Clusters":
        _, firsts = np.unique(numbers, return_index=True)
        return _Clusters(
            self.rows[firsts], self.labels[firsts], _means(self.means, numbers), _means(self.squares, numbers)
        )

    def distances(self, others: np.ndarray, products: np.ndarray) -> np.ndarray:
        """Measure from each cluster to a row of `others`, given the products of their means."""
        between_images = (self.squares[:, None] + self.squares[others]) / 2 - products
        return between_images + DISTANCE_BETWEEN_CLASSES * (self.labels[:, None] != self.labels[others])


def links_within_clusters(classes: list[np.ndarray], names: pd.Series, embeddings: Embeddings) -> np.ndarray:
    """Cluster the present groups by average linkage, and list a pair of rows for each merge, the closest first.

    Clusters of different classes merge only if they are much closer. If they merged as readily, classes that look alike
    would be held out together, and their confusions never tested. If they never did, a held-out scene would leave a
    hole that only other classes fill, and the accuracy could fall below chance.
    """
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import squareform

    vectors = scaled_to_classes(classes, embeddings.in_all_layers())
    images = _Clusters(
        np.arange(len(vectors)), class_numbers(classes), vectors, np.einsum("ij,ij->i", vectors, vectors)
    )
    clusters = images.joined(group_numbers(names))
    links = [np.empty((0, 2), int)]
    while len(clusters.rows) > IMAGES_TESTED:
        pairs, clusters = _join_nearest(clusters)
        links.append(pairs)
    if len(clusters.rows) > 1:
        distances = clusters.distances(np.arange(len(clusters.rows)), clusters.means @ clusters.means.T)
        tree = linkage(squareform(distances.clip(min=0).astype(float), checks=False), "average")
        row_of = clusters.rows.tolist()
        for first in tree[:, 0].astype(int):
            row_of.append(row_of[first])
        links.append(np.array(row_of)[tree[tree[:, 2] < CLUSTER_DISTANCE, :2].astype(int)])
    return np.concatenate(links)


def _join_nearest(clusters: _Clusters) -> tuple[np.ndarray, _Clusters]:
    """Join each cluster to its nearest, which at least halves their number. One that has none close by is finished."""
    near = nearest_neighbours(unit_rows(clusters.means), NEIGHBOURS, most_for_exact_search=IMAGES_TESTED)
    lengths = np.linalg.norm(clusters.means, axis=1)
    products = near.similarities * lengths[:, None] * lengths[near.rows]
    distances = clusters.distances(near.rows, products)
    nearest = distances.min(axis=1)
    own = np.argsort(nearest, kind="stable")[: (nearest < CLUSTER_DISTANCE).sum()]
    pairs = np.column_stack([own, near.rows[own, distances[own].argmin(axis=1)]])
    numbers = connected(len(nearest), pairs)
    has_grown = np.bincount(numbers) > 1
    return clusters.rows[pairs], _Clusters(*(values[has_grown] for values in clusters.joined(numbers)))


def lead_over_chance(classes: list[np.ndarray], names: pd.Series, embeddings: Embeddings) -> float:
    """Cross-validate a ridge classifier by group. Give its class-averaged accuracy over a guess's, less 1."""
    from sklearn.linear_model import RidgeClassifier
    from sklearn.metrics import balanced_accuracy_score
    from sklearn.model_selection import GroupKFold, cross_val_predict

    numbers = group_numbers(names)
    sample = [rows[:quota] for rows, quota in classes_to_test(classes, SMALLEST_CLASS)]
    sample = [rows for rows in sample if len(set(numbers[rows])) > 1]
    if len(sample) < 2:
        return 0.0
    rows = np.concatenate(sample)
    targets = class_numbers(classes)[rows]
    folds = GroupKFold(min(len(set(numbers[rows])), 5)).split(rows, groups=numbers[rows])
    classifier = RidgeClassifier(class_weight="balanced")
    predicted = cross_val_predict(classifier, within_class(embeddings.of(rows)), targets, cv=folds)
    return float(len(sample) * balanced_accuracy_score(targets, predicted) - 1)


def links_between_mutual_neighbours(images: int, embeddings: Embeddings) -> np.ndarray:
    """List the pairs of rows that are each among the other's nearest, the closest first."""
    near = nearest_neighbours(within_class(embeddings.of(np.arange(images))), NEIGHBOURS)
    pairs = np.column_stack([np.arange(images).repeat(NEIGHBOURS), near.rows.ravel()])
    is_mutual = (near.rows[pairs[:, 1]] == pairs[:, :1]).any(axis=1) & (pairs[:, 1] >= 0)
    return pairs[is_mutual][np.argsort(-near.similarities.ravel()[is_mutual], kind="stable")]
