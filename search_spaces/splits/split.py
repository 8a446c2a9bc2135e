"""The split: which images train, validate and test, with no group on two sides."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from search_spaces.config.study import Split
from search_spaces.errors import BadInput
from search_spaces.hashing import hash_texts, reseed
from search_spaces.splits.holdout import TEST, TRAIN, UNUSED, VAL, hold_out_across_classes, hold_out_in_class

PARTS = ("train", "val", "test", "unused")


def split_collection(table: pd.DataFrame, split: Split, earlier: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return the table with each image's part in `split`. `earlier` is the file of `split.extend`."""
    if split.source == "given":
        parts = _given(table, split)
    elif earlier is not None:
        parts = _extended(table, split, earlier)
    else:
        parts = _drawn(table, split, {TEST: split.test, VAL: split.val})
    return table.assign(split=pd.Categorical.from_codes(parts, PARTS))


def group_keys(table: pd.DataFrame) -> pd.Series:
    """Name each image's group, ignoring case. An image without one is a group of its own."""
    return table["group"].str.lower().where(table["group"] != "", "\n" + table["image"])


def rows_by_class(table: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each label with the positions of its rows."""
    yield from table.groupby("label", sort=True).indices.items()


def _drawn(
    table: pd.DataFrame, split: Split, counts: dict[int, int], sides: np.ndarray | None = None
) -> np.ndarray:
    """Hold out groups, unless `sides` already gives each row's, and draw each part from its groups."""
    codes, names = pd.factorize(group_keys(table), sort=True)
    name_hashes = hash_texts(names.tolist())
    image_hashes = reseed(hash_texts(table["image"].tolist()), f"split {split.seed}")
    if sides is None and split.scope == "collection":
        labels = pd.factorize(table["label"], sort=True)[0]
        ties = reseed(name_hashes, f"split {split.seed}")
        sides = hold_out_across_classes(codes, labels, ties, counts, split)[codes]
    parts = np.full(len(table), TRAIN, dtype=np.int8)
    for label, rows in rows_by_class(table):
        groups, inverse, sizes = np.unique(codes[rows], return_inverse=True, return_counts=True)
        ties = reseed(name_hashes[groups], f"split {split.seed} {label}")
        here = hold_out_in_class(sizes, ties, counts, split)[inverse] if sides is None else sides[rows]
        parts[rows[here != TRAIN]] = UNUSED
        for part, count in counts.items():
            held = here == part
            order = _in_turn(ties[inverse[held]], image_hashes[rows[held]])
            parts[rows[held][order if split.keep_unused else order[:count]]] = part
    return parts


def _in_turn(groups: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Order images so that every group gives one before any gives a second."""
    order = np.lexsort((images, groups))
    turn = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    return order[np.argsort(turn, kind="stable")]


def _given(table: pd.DataFrame, split: Split) -> np.ndarray:
    if "split" not in table:
        raise BadInput(
            "split.source is given, but the collection has no split of its own: no split column, "
            "no train/ and val/ or test/ folders, and no collection.train file."
        )
    parts = _codes(table, "the collection")
    if not (parts == TEST).any():
        parts[parts == VAL] = TEST
    if not (parts == TEST).any() or not (parts == TRAIN).any():
        raise BadInput(
            "The given split needs a train part and a test or val part. Or set split.source: drawn."
        )
    if split.val == 0:
        parts[parts == VAL] = UNUSED
    elif not (parts == VAL).any():
        train = parts == TRAIN
        parts[train] = _drawn(table[train], split, {VAL: split.val})
    return parts


def _codes(table: pd.DataFrame, origin: str) -> np.ndarray:
    names = {part: code for code, part in enumerate(PARTS)}
    names |= {"training": TRAIN, "valid": VAL, "validation": VAL, "testing": TEST}
    codes = table["split"].astype(str).str.lower().map(names)
    if codes.isna().any():
        row = table[codes.isna()].iloc[0]
        raise BadInput(f"In {origin}, {row['image']} has the split {row['split']!r}. Use {', '.join(PARTS)}.")
    return codes.to_numpy(dtype=np.int8, copy=True)


def _extended(table: pd.DataFrame, split: Split, earlier: pd.DataFrame) -> np.ndarray:
    def keys(frame: pd.DataFrame) -> pd.Series:
        return group_keys(frame) if split.scope == "collection" else frame["label"] + "\n" + group_keys(frame)

    was = _codes(earlier, str(split.extend))
    before = table["image"].map(dict(zip(earlier["image"], was, strict=True)))
    if before.isna().all():
        raise BadInput(f"split.extend: {split.extend} names none of this collection's images.")
    parts = before.fillna(TRAIN).to_numpy(dtype=np.int8, copy=True)
    # An image that was relabelled or regrouped holds out its present group too.
    held = pd.concat(
        [pd.Series(was, keys(earlier))[was != TRAIN], pd.Series(parts, keys(table))[parts != TRAIN]]
    )
    sides = keys(table).map(held.groupby(level=0).min()).fillna(TRAIN).to_numpy(dtype=np.int8)
    parts[(parts == TRAIN) & (sides != TRAIN)] = UNUSED
    new = ~table["label"].isin(table["label"][before.notna()]).to_numpy()
    if new.any():
        fixed = sides[new] if split.scope == "collection" else None
        parts[new] = _drawn(table[new], split, {TEST: split.test, VAL: split.val}, fixed)
    return parts


def leaked_test_images(table: pd.DataFrame) -> int:
    """Count the test images that share their class and group with a training image."""
    grouped = table[table["group"] != ""]
    keys = grouped["label"] + "\n" + group_keys(grouped)
    return int(keys[grouped["split"] == "test"].isin(keys[grouped["split"] == "train"].unique()).sum())
