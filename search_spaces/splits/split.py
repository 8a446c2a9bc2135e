"""The split: which images train, validate and test. It is drawn, given, or extended from an earlier one."""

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
    class_and_group_keys,
    group_keys,
    image_hashes,
    part_codes,
)
from search_spaces.splits.photographer_rule import hold_out_groups, round_robin_places


def split_collection(table: pd.DataFrame, split: Split, earlier: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return the table with each image's part in `split`. `earlier` is the file of `split.extend`.

    Under `split.folds` all images train, and each has a `fold` as well.
    """
    if split.folds:
        table = table.assign(fold=deal_folds(table, split))
        parts = np.full(len(table), TRAIN, dtype=np.int8)
    elif split.source == "given":
        parts = _keep_together(table, "copies", _use_given_split(table, split))
    elif earlier is not None:
        parts = keep_bursts_together(table, _extend_split(table, split, earlier))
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
    return _keep_together(table, "copies", _keep_together(table, "burst", parts))


def _keep_together(table: pd.DataFrame, column: str, parts: np.ndarray) -> np.ndarray:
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
    for share in (min(split.max_share, 1 / split.folds), split.max_share):
        parts = draw_split(table, replace(split, max_share=share), {VAL: split.val})
        if VAL in parts:
            break
    labels_that_train = table["label"][parts == TRAIN]
    parts[~table["label"].isin(labels_that_train).to_numpy()] = TRAIN  # validation never costs a whole class
    return parts


def _use_given_split(table: pd.DataFrame, split: Split) -> np.ndarray:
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
    elif VAL not in parts:
        is_train = parts == TRAIN
        carved = draw_split(table[is_train], split, {VAL: split.val})
        parts[is_train] = keep_bursts_together(table[is_train], carved)
    return parts


def _extend_split(table: pd.DataFrame, split: Split, earlier: pd.DataFrame) -> np.ndarray:
    """Keep the earlier parts. New images of held-out groups are unused, and new classes are split as usual."""
    earlier_parts = part_codes(earlier, str(split.extend))
    known_parts = table["image"].map(dict(zip(earlier["image"], earlier_parts, strict=True)))
    if known_parts.isna().all():
        raise BadInput(f"split.extend: {split.extend} names none of this collection's images.")
    parts = known_parts.fillna(TRAIN).to_numpy(dtype=np.int8, copy=True)

    # An image that was relabelled or regrouped holds out its present group as well as its earlier one.
    keys_of = group_keys if split.scope == "collection" else class_and_group_keys
    held_out_before = pd.Series(earlier_parts, keys_of(earlier))[earlier_parts != TRAIN]
    held_out_now = pd.Series(parts, keys_of(table))[parts != TRAIN]
    side_of_group = pd.concat([held_out_before, held_out_now]).groupby(level=0).min()
    sides = keys_of(table).map(side_of_group).fillna(TRAIN).to_numpy(dtype=np.int8)
    parts[(parts == TRAIN) & (sides != TRAIN)] = UNUSED

    known_labels = table["label"][known_parts.notna()]
    in_new_class = ~table["label"].isin(known_labels).to_numpy()
    if in_new_class.any():
        fixed_sides = sides[in_new_class] if split.scope == "collection" else None
        images_wanted = {TEST: split.test, VAL: split.val}
        parts[in_new_class] = draw_split(table[in_new_class], split, images_wanted, fixed_sides)
    return parts
