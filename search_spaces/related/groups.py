"""A collection's groups, what they rest on, and how further evidence joins them."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from search_spaces.related.counting import count_groups, effective_groups, group_numbers
from search_spaces.related.grouping import Grouping

# Joining two groupings must leave the equivalent of this many equal groups, or nearly as many as either has alone.
FEWEST_JOINED_GROUPS = 4
# A chain of links is cut where it would put more than this share of the images into one group.
LARGEST_CHAIN = 0.2


@dataclass(frozen=True)
class Groups:
    """`names` has each image's group, or nothing for an image that stands alone."""

    names: pd.Series
    groupings: tuple[Grouping, ...] = ()
    notes: tuple[str, ...] = ()

    def regrouped(self, names: pd.Series, grouping: Grouping) -> "Groups":
        """Take new names, if they put any images together that were apart."""
        if count_groups(names) == count_groups(self.names):
            return self
        return replace(self, names=names, groupings=tuple(dict.fromkeys([*self.groupings, grouping])))

    def with_note(self, note: str) -> "Groups":
        return replace(self, notes=tuple(dict.fromkeys([*self.notes, note])))


def connected(count: int, pairs: np.ndarray) -> np.ndarray:
    """Give one number to all the nodes that these pairs link."""
    from scipy.sparse import coo_array, csgraph  # only now, since most collections have nothing to join

    links = coo_array((np.ones(len(pairs), bool), pairs.T), shape=(count, count))
    return np.asarray(csgraph.connected_components(links, directed=False)[1])


def join(names: pd.Series, others: pd.Series) -> pd.Series:
    """Keep the groups of both whole. A joined group takes the first of its own names, or else of the others'."""
    own = group_numbers(names)
    theirs = group_numbers(others) + own.max() + 1
    sets = connected(theirs.max() + 1, np.column_stack([own, theirs]))[own]
    first = _first_names(names, sets)
    is_shared = np.bincount(sets)[sets] > 1
    return first.mask((first == "") & is_shared, _first_names(others, sets))


def _first_names(names: pd.Series, sets: np.ndarray) -> pd.Series:
    numbers, distinct = pd.factorize(names.where(names != ""), sort=True)
    firsts = np.full(sets.max() + 1, len(distinct))
    np.minimum.at(firsts, sets, np.where(numbers < 0, len(distinct), numbers))
    return pd.Series(np.array([*distinct, ""], object)[firsts[sets]], names.index, dtype=str)


def leaves_enough_groups(joined: pd.Series, *apart: pd.Series) -> bool:
    """Say whether groupings can all be kept whole, or would chain into too few groups to test on."""
    fewest_apart = min(effective_groups(names) for names in apart)
    return effective_groups(joined) >= min(FEWEST_JOINED_GROUPS, 0.8 * fewest_apart)


def links_that_can_hold(
    names: pd.Series, labels: pd.Series, pairs: np.ndarray, largest: float = LARGEST_CHAIN
) -> np.ndarray:
    """Mark the pairs of rows to keep together. They come strongest first, so a chain breaks at its weakest links.

    A group of one class is not limited, since that class may well be all one scene.
    """
    from scipy.cluster.hierarchy import DisjointSet

    numbers = group_numbers(names)
    sizes = np.bincount(numbers).tolist()
    classes = pd.Series(pd.factorize(labels)[0]).groupby(numbers)
    only_class = np.where(classes.min() == classes.max(), classes.min(), -1).tolist()
    sets = DisjointSet(np.unique(numbers[pairs]).tolist())
    holds = np.ones(len(pairs), bool)
    for position, (first, second) in enumerate(numbers[pairs].tolist()):
        first, second = sets[first], sets[second]
        if first == second:
            continue
        size = sizes[first] + sizes[second]
        label = only_class[first] if only_class[first] == only_class[second] else -1
        # One more image never makes a chain.
        if label < 0 and size > largest * len(names) and min(sizes[first], sizes[second]) > 1:
            holds[position] = False
            continue
        sets.merge(first, second)
        sizes[sets[first]] = size
        only_class[sets[first]] = label
    return holds
