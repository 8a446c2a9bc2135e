"""The summary of a reading: every row and file is used, or is left out for a reason."""

from collections import Counter
from dataclasses import dataclass

import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.wording import counted, name_some
from storage.collection.readers.folders import IN_NO_CLASS
from storage.collection.readers.levels import UNLABELLED_FOLDER
from storage.collection.readers.table import Annotations

USED = "used"
NO_LABEL = "no label"
# Reasons that a wrong reading gives to many rows at once
DOUBTFUL = f"{NO_LABEL}|{IN_NO_CLASS}|listed under two labels|a row labelled"
MOST_DOUBTFUL = 2 / 3


@dataclass(frozen=True, kw_only=True)
class ReadSummary:
    """`rows` counts a table's rows or the folders' images by their fate, and `other_images` the files beside those.

    `annotation_files` says of each whether it was read.
    """

    rows: dict[str, int]
    other_images: dict[str, int]
    annotation_files: dict[str, str]


def summarise_reading(reasons: pd.Series, annotations: Annotations) -> ReadSummary:
    """Count by the kind of reason, without its particulars."""
    rows: Counter[str] = Counter({USED: 0})
    for reason, count in reasons.value_counts().items():
        kind = "naming no image" if reason.startswith("a row labelled") else reason.partition(":")[0]
        rows[kind or USED] += count
    return ReadSummary(
        rows=dict(rows + Counter(annotations.rows_left_out)),
        other_images=dict(Counter(annotations.skipped.values())),
        annotation_files=annotations.files,
    )


def describe_skipped(annotations: Annotations) -> tuple[str, ...]:
    """Say what a reading left out before it made its table."""
    notes = [f"Rows {kind} are left out: {count:,}." for kind, count in annotations.rows_left_out.items()]
    for reason, count in Counter(annotations.skipped.values()).items():
        example = next(image for image, own in annotations.skipped.items() if own == reason)
        notes.append(f"Skipped, as {reason}: {counted(count, 'file')}, such as {example}.")
    return tuple(notes)


def refuse_if_much_is_left(table: pd.DataFrame, annotations: Annotations, max_excluded: float) -> None:
    """Refuse a reading that leaves most rows without one label. A test part may well have none."""
    left_out = table[table["reason"] != ""]
    doubtful = left_out[left_out["reason"].str.match(DOUBTFUL)]
    is_expected = (
        doubtful["image"]
        .map(lambda image: any(map(UNLABELLED_FOLDER.fullmatch, image.split("/")[:-1])))
        .astype(bool)
    )
    if "split" in doubtful:
        is_expected |= doubtful["split"].str.lower().str.startswith("test")
    doubtful = doubtful[~is_expected]
    used = table["label"][table["reason"] == ""]
    share = len(doubtful) / max(1, len(doubtful) + len(used))
    is_typed_once = not annotations.is_listed and used.is_unique and len(doubtful) >= len(used) > 1
    if share > max_excluded and (share > MOST_DOUBTFUL or is_typed_once):
        reason = doubtful["reason"].mode()[0]
        advice = (
            "If each label is typed only on the first of its rows, fill it down. " if is_typed_once else ""
        )
        raise BadInput(
            f"Read as {annotations.read_as}, {len(doubtful):,} of {len(table):,} images would be left out ({reason}), "
            f"such as {name_some(doubtful['image'], 3)}. That reading is probably wrong. {advice}If it is right, set "
            "collection.max_excluded: 1."
        )
