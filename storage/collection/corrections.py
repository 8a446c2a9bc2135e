"""`collection.corrections`: decisions that relabel, add and drop images. The originals are never touched."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.wording import counted, name_some
from storage.collection.named_images import ImageFinder, read_columns
from storage.collection.samples import MACHINE_LABEL, split_sample_name
from storage.collection.spelling import compared_form
from storage.fs.paths import StoragePath

DROPPED = "dropped by a correction"
# The values of a table's column `correction`
CONFIRMED = "confirmed"
RELABELLED = "relabelled"
ADDED = "added"


def read_corrections(file: StoragePath) -> pd.DataFrame:
    """Read `image`, `label` and `group`."""
    table = read_columns(file, ["image", "label"], optional=["group"])
    for value in table.to_numpy().ravel().tolist():
        if "\n" in value:
            raise BadInput(f"{file}: {value[:80]!r} spans lines. Look for a stray quotation mark.")
    if (table["image"] == "").any():
        raise BadInput(
            f"{file}: a row labelled {table['label'][table['image'] == ''].iloc[0]!r} names no image."
        )
    return table


def apply_corrections(
    table: pd.DataFrame, root: StoragePath, files: Sequence[str]
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """Return the table as corrected, with notes on what that did. Of two rows for one image, the later holds."""
    rows_of: dict[str, list[int]] = defaultdict(list)
    for row, sample in enumerate(table["image"].tolist()):
        file, box = split_sample_name(sample)
        rows_of[sample].append(row)
        if box:  # a row that names a whole frame stands for all its boxes
            rows_of[file].append(row)
    finder = ImageFinder(rows_of, root)

    notes = []
    labels: dict[str, str] = {}
    groups: dict[str, str] = {}
    for path in map(StoragePath, files):
        unmatched = []
        for typed, label, group in read_corrections(path).itertuples(index=False):
            image = finder.name_of(typed)
            if image not in rows_of and not (root / split_sample_name(image)[0]).is_file():
                unmatched.append(typed)
                continue
            labels.pop(image, None)  # so that it moves to the end
            labels[image] = label
            groups[image] = group or groups.get(image, "")
        if unmatched:
            notes.append(
                f"{path} has {counted(len(unmatched), 'row')} with no such image, and so with no effect: "
                f"{name_some(unmatched, 10)}. Paths are absolute, or start from {root}."
            )

    new_images = [image for image in labels if image not in rows_of]
    rows_of |= {image: [len(table) + number] for number, image in enumerate(new_images)}
    rows = [(row, label, groups[image]) for image, label in labels.items() for row in rows_of[image]]
    changes = pd.DataFrame(rows, columns=["row", "label", "group"]).drop_duplicates("row", keep="last")
    corrected = _with_changes(_with_new_rows(table, new_images), changes.set_index("row"), len(table))
    return corrected, (*notes, *_describe_effects(corrected))


def _with_new_rows(table: pd.DataFrame, images: Sequence[str]) -> pd.DataFrame:
    """Where the collection has a split of its own, new images train."""
    new_rows = pd.DataFrame({"image": pd.Series(images, dtype=str), "split": "train"})
    return pd.concat([table, new_rows.reindex(columns=table.columns, fill_value="")], ignore_index=True)


def _with_changes(table: pd.DataFrame, changes: pd.DataFrame, old_rows: int) -> pd.DataFrame:
    spellings = {compared_form(label): label for label in table["label"].unique()}
    columns = {name: table[name].tolist() for name in ("label", "group", "reason")}
    columns["correction"] = [""] * len(table)
    for row, typed, group in changes.itertuples():
        label = spellings.setdefault(compared_form(typed), typed)
        if not label:
            columns["reason"][row] = DROPPED
            continue
        if row >= old_rows or not columns["label"][row]:
            columns["correction"][row] = ADDED
        else:
            columns["correction"][row] = CONFIRMED if label == columns["label"][row] else RELABELLED
        if columns["correction"][row] != CONFIRMED or columns["reason"][row] == MACHINE_LABEL:
            columns["reason"][row] = ""
        columns["label"][row] = label
        columns["group"][row] = group or columns["group"][row]
    return table.assign(**columns)


def _describe_effects(table: pd.DataFrame) -> Iterator[str]:
    relabelled = int((table["correction"] == RELABELLED).sum())
    added = int((table["correction"] == ADDED).sum())
    dropped = int((table["reason"] == DROPPED).sum())
    if relabelled or added or dropped:
        yield f"Corrections: {relabelled:,} relabelled, {added:,} added and {dropped:,} dropped."
    if added:
        yield (
            "Images that a model chose for labelling are no fair sample: they are harder than usual, and more often "
            "rare. Accuracy measured with them tends to be too low, and can fall while the model improves. Triage also "
            "takes classes to be as frequent as they now are. Compare rounds with `longtail evaluate`, on images that "
            "were picked at random."
        )
    if relabelled or dropped:
        yield (
            "If only the labels that a model doubted were checked, the next estimate is a little too high: wrong "
            "labels that it agrees with still count as right."
        )
