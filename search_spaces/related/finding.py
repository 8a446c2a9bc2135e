"""From a collection's present groups to all that its metadata and its embeddings show.

This runs twice: on thumbnails, when a collection is read, and on features, in the commands that compute them.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.related.clusters import (
    CLUSTER_DISTANCE,
    is_clustered,
    lead_over_chance,
    links_between_mutual_neighbours,
    links_within_clusters,
    scaled_to_classes,
)
from search_spaces.related.counting import count_groups, group_numbers
from search_spaces.related.embeddings import Embeddings, shuffled_classes
from search_spaces.related.grouping import CHAINED, CLUSTERED, SEEN
from search_spaces.related.groups import Groups, connected, join, links_that_can_hold
from search_spaces.related.implied import ImageMetadata, orders, shared_values
from search_spaces.related.named import keep_whole
from search_spaces.related.similarity import NearestInClass

# With more, a held-out stretch lies too close to those that train, and its figure is too high.
BLOCKS = 5


def cut_into_blocks(
    table: pd.DataFrame,
    classes: list[np.ndarray],
    names: pd.Series,
    positions: np.ndarray,
    embeddings: Embeddings,
) -> pd.Series:
    """Name each image's stretch: of the whole collection if its classes share the order, or else of its class.

    A present group goes whole into the stretch in which it starts.
    """
    numbers = group_numbers(names)
    starts = pd.Series(positions).groupby(numbers).transform("min").to_numpy()
    order = np.lexsort((positions, numbers, starts))
    place = np.argsort(order)
    if _classes_are_interleaved(table, positions, order):
        passed_cuts = np.searchsorted(_weakest_gaps(order, embeddings), place, side="right")
        stretches = pd.Series(1 + passed_cuts).groupby(numbers).transform("min")
        can_be_tested = stretches.groupby(table["label"].to_numpy()).nunique() > 1
        if can_be_tested.mean() >= 0.5:
            return "stretch " + stretches.astype(str)
    vectors = scaled_to_classes(classes, embeddings)
    own = np.ones(len(order), int)
    for rows in classes:
        in_order = rows[np.argsort(place[rows])]
        own[in_order] += np.searchsorted(
            _gaps_between_scenes(vectors[in_order]), np.arange(len(rows)), side="right"
        )
    stretches = table["label"] + ", stretch " + pd.Series(own).astype(str)
    return stretches.groupby(numbers).transform("first")


def _classes_are_interleaved(table: pd.DataFrame, positions: np.ndarray, order: np.ndarray) -> bool:
    """It is not so where each class counts its images from 1, or has a range of numbers to itself."""
    labels, distinct = pd.factorize(table["label"])
    is_shared = pd.Series(labels).groupby(positions).transform("nunique") > 1
    return bool(is_shared.mean() < 0.5 and np.count_nonzero(np.diff(labels[order])) > 2 * len(distinct))


def _even_cuts(images: int) -> np.ndarray:
    return np.arange(1, BLOCKS) * images // BLOCKS


def _weakest_gaps(order: np.ndarray, embeddings: Embeddings) -> np.ndarray:
    """Move each even cut a little, to where the images on its two sides differ most."""
    reach = len(order) // BLOCKS // 3
    cuts = []
    for cut in _even_cuts(len(order)):
        steps = np.diff(embeddings.of(order[cut - reach - 1 : cut + reach + 1]), axis=0)
        cuts.append(cut - reach + np.linalg.norm(steps, axis=1).argmax())
    return np.array(cuts)


def _gaps_between_scenes(in_order: np.ndarray) -> np.ndarray:
    """Move each even cut of one class to the nearest place where the scene changes. There may be none."""
    gaps = 1 + np.flatnonzero(np.square(np.diff(in_order, axis=0)).sum(axis=1) / 2 > CLUSTER_DISTANCE)
    if not len(gaps):
        return gaps
    return np.unique(gaps[np.abs(gaps - _even_cuts(len(in_order))[:, None]).argmin(axis=1)])


def find_related(
    table: pd.DataFrame, groups: Groups, metadata: ImageMetadata, embeddings: Embeddings
) -> Groups:
    """Join the groups of a table of `image`, `label` and `digest`, for as long as any test finds relatives apart."""
    found = _find_related(table, groups, metadata, embeddings)
    if metadata.other_seconds is not None:
        other = _find_related(table, groups, replace(metadata, seconds=metadata.other_seconds), embeddings)
        if not np.array_equal(group_numbers(found.names), group_numbers(other.names)):
            raise BadInput(
                f"Which images stay together depends on the order of the frames. {metadata.why_two_readings}"
            )
    return found


def _find_related(
    table: pd.DataFrame, groups: Groups, metadata: ImageMetadata, embeddings: Embeddings
) -> Groups:
    if any(grouping.is_order for grouping in groups.groupings):
        return groups  # what recurs from stretch to stretch will recur in later frames too
    if CHAINED in groups.groupings:
        return groups  # what else is alike is shared by all classes
    classes = shuffled_classes(table)
    untried = list(shared_values(table, metadata))
    while True:
        nearest = NearestInClass.find(classes, groups.names, embeddings)
        hits = [nearest.hits_of_values(values) for _, values in untried]
        if not any(hits):
            break
        groups = keep_whole(groups, *untried.pop(int(np.argmax(hits))), table["label"], embeddings)
    # Orders come after the values, since a stretch could end among images that share one.
    possible_orders = list(orders(table["image"], metadata))
    hits = [nearest.hits_of_order(positions) for _, positions in possible_orders]
    if not any(hits):
        return _with_clusters(table, classes, groups, embeddings)
    grouping, positions = possible_orders[int(np.argmax(hits))]
    return groups.regrouped(cut_into_blocks(table, classes, groups.names, positions, embeddings), grouping)


def _with_clusters(
    table: pd.DataFrame, classes: list[np.ndarray], groups: Groups, embeddings: Embeddings
) -> Groups:
    """Clusters that score below chance follow something that all classes share, such as the slices of scans."""
    if not is_clustered(classes, groups.names, embeddings):
        return groups

    def linked(pairs: np.ndarray) -> pd.Series:
        sets = connected(len(table), pairs[links_that_can_hold(groups.names, table["label"], pairs)])
        return join(groups.names, "like " + table["image"].groupby(sets).transform("first"))

    names = linked(links_within_clusters(classes, groups.names, embeddings))
    if lead_over_chance(classes, names, embeddings) < -1 / 3:
        chains = linked(links_between_mutual_neighbours(len(table), embeddings))
        # Labels that are noise may score that low too. Chains then find the same scenes, or break them up.
        kept, ignored = (lead_over_chance(classes, each, embeddings) for each in (chains, groups.names))
        if count_groups(chains) > 2 * count_groups(names) and kept < ignored / 2:
            return groups.regrouped(chains, CHAINED)
    return groups.regrouped(names, CLUSTERED if embeddings.are_features else SEEN)
