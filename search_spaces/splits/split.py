"""The split: which images train, validate and test. It is drawn or given. `extending` keeps an earlier one."""

from dataclasses import replace

import numpy as np
import pandas as pd

from search_spaces.config.study import Split
from search_spaces.errors import BadInput
from search_spaces.hashing import hash_texts, reseed
from search_spaces.splits.across_classes import hold_out_across_classes
from search_spaces.splits.folds import NO_FOLD, deal_folds
from search_spaces.splits.parts import (
    PARTS,
    TEST,
    TRAIN,
    UNUSED,
    VAL,
    as_first_named,
    class_and_group_keys,
    group_keys,
    image_hashes,
    part_codes,
)
from search_spaces.splits.photographer_rule import hold_out_groups, round_robin_places


def split_collection(table: pd.DataFrame, split: Split) -> pd.DataFrame:
    """Return the table with each image's part in `split`.

    Under `split.folds` all images train, and each has a `fold` as well.
    """
    if split.folds:
        named = (
            table.assign(group=table["digest"].groupby(group_keys(table)).transform("min"))
            if split.folds_by == "content"
            else table
        )
        table = table.assign(fold=deal_folds(named, split))
        parts = np.full(len(table), TRAIN, dtype=np.int8)
    elif split.source == "given":
        parts = keep_together(table, "copies", _use_given_split(table, split))
    else:
        parts = keep_bursts_together(table, draw_split(table, split, {TEST: split.test, VAL: split.val}))
    return table.assign(split=pd.Categorical.from_codes(parts, PARTS))


def split_manifest(table: pd.DataFrame) -> pd.DataFrame:
    """List each image's label and group, and its part; or else its fold, which is empty if it always trains."""
    manifest = table[["image", "label", "group"]]
    if "fold" in table:
        return manifest.assign(fold=table["fold"].astype(str).replace(str(NO_FOLD), ""))
    return manifest.assign(split=table["split"].astype(str))


def draw_split(
    table: pd.DataFrame, split: Split, images_wanted: dict[int, int], sides: np.ndarray | None = None
) -> np.ndarray:
    """Hold out groups, unless `sides` already gives each row's, and fill each part from its groups."""
    salt = f"split {split.seed}"
    groups, group_names = pd.factorize(group_keys(table), sort=True)
    group_hashes = hash_texts(group_names.tolist())
    labels, label_names = pd.factorize(table["label"], sort=True)
    class_salts = hash_texts(f"{salt} {label}" for label in label_names.tolist())
    tie_breaks = reseed(group_hashes[groups], class_salts[labels])
    if sides is None and split.scope == "collection":
        sides = hold_out_across_classes(groups, labels, reseed(group_hashes, salt), images_wanted, split)[
            groups
        ]
    elif sides is None:
        # Each group of each class, by one of its rows.
        own_groups, _ = pd.factorize(groups * len(label_names) + labels)
        sizes = np.bincount(own_groups)
        rows = np.empty(len(sizes), int)
        rows[own_groups] = np.arange(len(table))
        sides = hold_out_groups(labels[rows], sizes, tie_breaks[rows], images_wanted, split)[own_groups]

    parts = np.where(sides == TRAIN, TRAIN, UNUSED).astype(np.int8)
    for part, count in images_wanted.items():
        rows = np.flatnonzero(sides == part)
        places = round_robin_places(
            labels[rows], tie_breaks[rows], reseed(image_hashes(table.iloc[rows]), salt)
        )
        parts[rows if split.keep_unused else rows[places < count]] = part
    return parts


def parts_in_fold(table: pd.DataFrame, split: Split, fold: int | None, with_validation: bool) -> np.ndarray:
    """Give each row its part for one fold's model, or, without a fold, for the model that trains on all."""
    parts = np.full(len(table), TRAIN, dtype=np.int8)
    if fold is not None:
        parts[table["fold"].to_numpy() == fold] = TEST
    if with_validation:
        is_train = parts == TRAIN
        parts[is_train] = _carve_validation(table[is_train], split)
    return keep_bursts_together(table, parts)


def keep_bursts_together(table: pd.DataFrame, parts: np.ndarray) -> np.ndarray:
    """Leave a burst, or a set of copies, in one part. Only one with two labels could be in several."""
    return keep_together(table, "copies", keep_together(table, "burst", parts))


def keep_together(table: pd.DataFrame, column: str, parts: np.ndarray) -> np.ndarray:
    """Of the rows with one value in a column, keep those in test, else those in validation. The others are unused."""
    if column not in table:
        return parts
    in_play = (table[column] != "").to_numpy() & (parts != UNUSED)
    furthest = (
        pd.Series(parts[in_play]).groupby(table[column].to_numpy()[in_play]).transform("max").to_numpy()
    )
    parts = parts.copy()
    parts[in_play] = np.where(parts[in_play] == furthest, furthest, UNUSED)
    return parts


def _carve_validation(table: pd.DataFrame, split: Split) -> np.ndarray:
    """Hold out a fold's share of the groups; or, if that comes to none, as many as `split.max_share` allows."""
    assert split.folds
    # Only the images that a class began with are drawn from, under their first names, so that no change moves any.
    table = as_first_named(table)
    arrival = table.get("arrival", pd.Series(0, table.index))
    is_first = (arrival == arrival.min()).to_numpy()
    parts = np.full(len(table), TRAIN, dtype=np.int8)
    for share in (min(split.max_share, 1 / split.folds), split.max_share):
        parts[is_first] = draw_split(table[is_first], replace(split, max_share=share), {VAL: split.val})
        if VAL in parts:
            break
    if not is_first.all():
        keys = (group_keys if split.scope == "collection" else class_and_group_keys)(table)
        is_held_out = keys.isin(keys[parts != TRAIN]).to_numpy()
        parts[~is_first & is_held_out] = UNUSED
        rows = ~is_first & (arrival == arrival.groupby(table["label"]).transform("min")).to_numpy()
        if rows.any():  # of new classes
            sides = np.where(is_held_out[rows], VAL, TRAIN) if split.scope == "collection" else None
            parts[rows] = draw_split(table[rows], replace(split, max_share=share), {VAL: split.val}, sides)
            parts[~is_first & ~rows & keys.isin(keys[parts != TRAIN]).to_numpy()] = UNUSED
    labels_that_train = table["label"][parts == TRAIN]
    parts[~table["label"].isin(labels_that_train).to_numpy()] = TRAIN  # validation never costs a whole class
    return parts


def given_parts(table: pd.DataFrame, split: Split) -> np.ndarray:
    """Read the collection's own split. Without a test part, its validation part is that."""
    if "split" not in table:
        raise BadInput(
            "split.source is given, but the collection has no split of its own: no split column, "
            "no train/ and val/ or test/ folders, and no collection.train file."
        )
    parts = part_codes(table, "the collection")
    if TEST not in parts:
        parts[parts == VAL] = TEST
    if TEST not in parts or TRAIN not in parts:
        raise BadInput(
            "The given split needs a train part and a test or val part. Or set split.source: drawn."
        )
    if split.val == 0:
        parts[parts == VAL] = UNUSED
    return parts


def _use_given_split(table: pd.DataFrame, split: Split) -> np.ndarray:
    parts = given_parts(table, split)
    if split.val and VAL not in parts:
        is_train = parts == TRAIN
        carved = draw_split(table[is_train], split, {VAL: split.val})
        parts[is_train] = keep_bursts_together(table[is_train], carved)
    return parts
