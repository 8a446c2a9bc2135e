"""From a collection's present groups to all that its clues and its looks show.

This runs twice: on thumbnails, when a collection is read, and on features, in the commands that compute them.
"""

import numpy as np
import pandas as pd

from search_spaces.related.clumps import is_clumped, links_within_clumps
from search_spaces.related.grouping import NEW_SCENES, Grouping
from search_spaces.related.groups import Groups, connected, join, leaves_enough_groups, links_that_can_hold
from search_spaces.related.implied import Clues, orders, shared_values
from search_spaces.related.likeness import NearestInClass
from search_spaces.related.looks import Looks, shuffled_classes
from search_spaces.related.stretches import cut_into_stretches

SEEN = Grouping(by="shots of one scene, by their pixels", holds_for=NEW_SCENES)
CLUMPED = Grouping(by="views of one thing, by their features", holds_for=NEW_SCENES)


def find_related(table: pd.DataFrame, groups: Groups, clues: Clues, looks: Looks) -> Groups:
    """Join the groups of a table of `image`, `label` and `digest`, for as long as any test finds relatives apart."""
    if any(grouping.is_order for grouping in groups.groupings):
        return groups  # what recurs from stretch to stretch will recur in later frames too
    classes = shuffled_classes(table)
    untried = list(shared_values(table["image"], clues))
    while True:
        nearest = NearestInClass.find(classes, groups.names, looks)
        hits = [nearest.hits_of_values(values) for _, values in untried]
        if not any(hits):
            break
        groups = with_values_joined(groups, *untried.pop(int(np.argmax(hits))))
    # Orders come after the values, since a stretch could end among images that share one.
    possible_orders = list(orders(table["image"], clues))
    hits = [nearest.hits_of_order(positions) for _, positions in possible_orders]
    if not any(hits):
        return _with_clumps(table, classes, groups, looks)
    grouping, positions = possible_orders[int(np.argmax(hits))]
    return groups.regrouped(cut_into_stretches(table, classes, groups.names, positions, looks), grouping)


def with_values_joined(groups: Groups, grouping: Grouping, values: pd.Series) -> Groups:
    """Keep together the images that share a value, unless that leaves too few groups."""
    joined = join(groups.names, values)
    if leaves_enough_groups(joined, groups.names, values):
        return groups.regrouped(joined, grouping)
    return groups.with_note(
        f"Images are also related by {grouping.by}. That is not kept whole as well, since it would leave too few "
        "groups to test on."
    )


def _with_clumps(table: pd.DataFrame, classes: list[np.ndarray], groups: Groups, looks: Looks) -> Groups:
    if not is_clumped(classes, groups.names, looks):
        return groups
    pairs = links_within_clumps(classes, groups.names, looks)
    sets = connected(len(table), pairs[links_that_can_hold(groups.names, table["label"], pairs)])
    clumps = "like " + table["image"].groupby(sets).transform("first")
    return groups.regrouped(join(groups.names, clumps), CLUMPED if looks.are_features else SEEN)
