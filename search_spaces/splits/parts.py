"""The parts of a split, and the views of a collection's table that splitting needs."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from search_spaces.errors import BadInput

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


def group_keys(table: pd.DataFrame) -> pd.Series:
    """Name each image's group, ignoring case. An image without one is a group of its own."""
    # No group's name has a line break, so an image's own key can never equal one.
    return table["group"].str.lower().where(table["group"] != "", "\n" + table["image"])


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
