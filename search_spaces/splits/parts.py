"""The parts of a split, and the views of a collection's table that splitting needs."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.hashing import hash_texts

# A part's code is its position in `PARTS`.
PARTS = ("train", "val", "test", "unused")
TRAIN, VAL, TEST, UNUSED = range(4)
# With fewer groups among the test images, no interval can be given.
FEWEST_TEST_GROUPS = 5
OTHER_SPELLINGS = {"training": TRAIN, "valid": VAL, "validation": VAL, "testing": TEST}


def part_codes(table: pd.DataFrame, origin: str) -> np.ndarray:
    """Read a `split` column that a user wrote. `origin` names the table in a message."""
    code_of = {part: code for code, part in enumerate(PARTS)} | OTHER_SPELLINGS
    codes = table["split"].astype(str).str.lower().map(code_of)
    if codes.isna().any():
        row = table[codes.isna()].iloc[0]
        raise BadInput(f"In {origin}, {row['image']} has the split {row['split']!r}. Use {', '.join(PARTS)}.")
    return codes.to_numpy(dtype=np.int8, copy=True)


def image_hashes(table: pd.DataFrame) -> np.ndarray:
    """Hash each image's name. A collection that has just been read has them at hand."""
    return table["image_hash"].to_numpy() if "image_hash" in table else hash_texts(table["image"].tolist())


def as_first_named(table: pd.DataFrame) -> pd.DataFrame:
    """Give images and classes that have been renamed the names that they first had."""
    if "first_name" in table:
        table = table.drop(columns="image_hash", errors="ignore").assign(image=table["first_name"])
    return table.assign(label=table["first_label"]) if "first_label" in table else table


def hash_repeated_texts(texts: pd.Series) -> np.ndarray:
    """Hash a column that has few distinct values."""
    codes, distinct = pd.factorize(texts)
    return hash_texts(distinct.tolist())[codes]


def places_in_runs(*keys: np.ndarray) -> np.ndarray:
    """Number the rows from 0, starting again wherever any of the keys changes."""
    positions = np.arange(len(keys[0]))
    starts_run = np.any([key[1:] != key[:-1] for key in keys], axis=0)
    starts = np.concatenate([positions[:1], np.where(starts_run, positions[1:], 0)])
    return positions - np.maximum.accumulate(starts)


def group_keys(table: pd.DataFrame) -> pd.Series:
    """Name each image's group, ignoring case. An image without one is a group of its own."""
    # No group's name has a line break, so an image's own key can never equal one.
    has_group = table["group"] != ""
    lower_case = table["group"].str.lower()
    return lower_case if has_group.all() else lower_case.where(has_group, "\n" + table["image"])


def class_and_group_keys(table: pd.DataFrame) -> pd.Series:
    """Name each image's group within its class."""
    return table["label"] + "\n" + group_keys(table)


def rows_by_class(table: pd.DataFrame) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each label with the positions of its rows."""
    yield from table.groupby("label", sort=True).indices.items()


def leaked_test_images(table: pd.DataFrame) -> int:
    """Count the test images that share their class and group with a training image."""
    grouped = table[table["group"] != ""]
    keys = class_and_group_keys(grouped)
    training_keys = keys[grouped["split"] == "train"].unique()
    return int(keys[grouped["split"] == "test"].isin(training_keys).sum())
