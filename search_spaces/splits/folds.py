"""Folds by group: every image is tested once, by a model that saw nothing of its group."""

import heapq

import numpy as np
import pandas as pd

from search_spaces.config.study import Split
from search_spaces.hashing import hash_texts, reseed
from search_spaces.splits.parts import group_keys, rows_by_class

# Folds are numbered from 1. An image in no fold trains every model.
NO_FOLD = 0


def deal_folds(table: pd.DataFrame, split: Split) -> np.ndarray:
    """Give each row its fold. A group stays in one: within each class, or for all classes under that scope."""
    assert split.folds
    salt = f"folds {split.seed}"
    groups, group_names = pd.factorize(group_keys(table), sort=True)
    tie_breaks = reseed(hash_texts(group_names.tolist()), salt)
    labels, _ = pd.factorize(table["label"], sort=True)
    if split.scope == "collection":
        folds = _deal_across_classes(groups, labels, tie_breaks, split.folds)[groups]
        return settle_folds(table, folds, labels, groups)

    folds = np.full(len(table), NO_FOLD)
    for label, rows in rows_by_class(table):
        own_groups, group_of_row, sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
        if len(own_groups) > 1:
            # Each class starts at a fold of its own, so that the small ones do not crowd into the first.
            first_fold = int(hash_texts([f"{salt} {label}"])[0] % split.folds)
            turns = _deal_evenly(sizes, tie_breaks[own_groups], split.folds)
            folds[rows] = 1 + (first_fold + turns[group_of_row]) % split.folds
    return settle_folds(table, folds, labels, groups)


def settle_folds(
    table: pd.DataFrame, folds: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Take the classes that cannot be tested out of all folds, and bring copies under two labels into one."""
    while True:
        # A class that lies in one fold cannot be tested. If it left that fold's model, the fold's test images
        # would have fewer wrong answers to choose from, and would be flattered.
        folds_of_class = pd.Series(folds).groupby(labels).transform("nunique").to_numpy()
        settled = np.where(folds_of_class > 1, folds, NO_FOLD)
        if "copies" not in table:
            return settled
        is_copy = (table["copies"] != "").to_numpy()
        copies = table["copies"].to_numpy()[is_copy]
        settled[is_copy] = pd.Series(settled[is_copy]).groupby(copies).transform("min").to_numpy()
        settled = pd.Series(settled).groupby([labels, groups]).transform("min").to_numpy()
        if np.array_equal(settled, folds):
            return settled
        folds = settled


def _deal_evenly(sizes: np.ndarray, tie_breaks: np.ndarray, folds: int) -> np.ndarray:
    """Give each group, from the largest down, to the fold with the fewest images so far."""
    fold_of_group = np.empty(len(sizes), int)
    emptiest_first = [(0, fold) for fold in range(folds)]
    for group in np.lexsort((tie_breaks, -sizes)):
        images, fold = emptiest_first[0]
        fold_of_group[group] = fold
        heapq.heapreplace(emptiest_first, (images + int(sizes[group]), fold))
    return fold_of_group


def _deal_across_classes(
    groups: np.ndarray, labels: np.ndarray, tie_breaks: np.ndarray, folds: int
) -> np.ndarray:
    """Give each group, from the largest down, to the fold that so far has least of the group's own classes."""
    class_sizes = np.bincount(labels)
    group_sizes = np.bincount(groups)
    pairs, pair_sizes = np.unique(groups * len(class_sizes) + labels, return_counts=True)
    pair_groups, pair_labels = np.divmod(pairs, len(class_sizes))
    pair_shares = pair_sizes / class_sizes[pair_labels]
    group_starts = np.searchsorted(pair_groups, np.arange(len(group_sizes) + 1))

    shares_dealt = np.zeros((folds, len(class_sizes)))
    images_dealt = np.zeros(folds, int)
    fold_of_group = np.empty(len(group_sizes), int)
    for group in np.lexsort((tie_breaks, -group_sizes)):
        own = slice(group_starts[group], group_starts[group + 1])
        overlaps = shares_dealt[:, pair_labels[own]] @ pair_shares[own]
        fold = np.lexsort((images_dealt, overlaps.round(12)))[0]
        shares_dealt[fold, pair_labels[own]] += pair_shares[own]
        images_dealt[fold] += group_sizes[group]
        fold_of_group[group] = fold + 1
    return fold_of_group
