"""`collection.corrections`: decisions that relabel, add and drop images. The originals are never touched."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from search_spaces.wording import counted, name_some
from storage.collection.disagreements import Decision, describe_disagreements, find_disagreements
from storage.collection.named_images import ImageFinder, in_moved_project, read_columns
from storage.collection.origins import ORIGIN_COLUMNS, groups_by_folder, recall_origins
from storage.collection.readers.table import OTHER_GROUP
from storage.collection.samples import MACHINE_LABEL, split_sample_name
from storage.collection.spelling import compared_form
from storage.fs.paths import StoragePath, resolve_path

DROPPED = "dropped by a correction"
# The values of a table's column `correction`
CONFIRMED = "confirmed"
RELABELLED = "relabelled"
ADDED = "added"


class Corrected(NamedTuple):
    """A table as corrected, notes on what that did, and the images on which the files disagree."""

    table: pd.DataFrame
    notes: tuple[str, ...] = ()
    disputed: Mapping[str, list[Decision]] = {}


def read_corrections(file: StoragePath) -> pd.DataFrame:
    """Read `image` and `label`, and any columns that say where an image was taken."""
    table = read_columns(file, ["image", "label"], (*ORIGIN_COLUMNS, "event", "settles"), prefix=OTHER_GROUP)
    table["settles"] = table["settles"].mask(table["settles"].str.lower().isin(["false", "no", "0"]), "")
    events = table.pop("event")  # as a file of predictions calls the bursts
    table["burst"] = events.where(events != "", table["burst"])
    for value in table.drop(columns="image").to_numpy().ravel().tolist():
        if "\n" in value:
            raise BadInput(f"{file}: {value[:80]!r} spans lines. Look for a stray quotation mark.")
    if (table["image"] == "").any():
        raise BadInput(
            f"{file}: a row labelled {table['label'][table['image'] == ''].iloc[0]!r} names no image."
        )
    return table


def apply_corrections(
    table: pd.DataFrame, root: StoragePath, source: Source, origins: Sequence[StoragePath]
) -> Corrected:
    """Correct a table. Of two rows for one image, the later holds."""
    rows_of: dict[str, list[int]] = defaultdict(list)
    for row, sample in enumerate(table["image"].tolist()):
        frame, box = split_sample_name(sample)
        rows_of[sample].append(row)
        if box:  # a row that names a whole frame stands for all its boxes
            rows_of[frame].append(row)
    finder = ImageFinder(rows_of, root)

    def find(typed: str, file: StoragePath) -> str | None:
        for path in (in_moved_project(typed, file, root), *_moved_paths(typed, source.listed("moved_to"))):
            image = finder.name_of(path)
            if image in rows_of or (root / split_sample_name(image)[0]).is_file():
                return image
        return None

    def is_in_collection_by_its_end(typed: str) -> bool:
        """A dropped file may well have been deleted. But one that has only moved must not come back in silence."""
        return any(path.lstrip("/") in rows_of for path in _moved_paths(typed, [""]) if path.count("/") > 1)

    changes: dict[str, dict[str, str]] = {}
    decisions = []
    for file in map(StoragePath, source.correction_files):
        lost = []
        rows = read_corrections(file)
        typed_names = rows.pop("image").tolist()
        images = [find(typed, file) for typed in typed_names]
        added = [image for image in images if image and image not in rows_of]
        files = {image: resolve_path(split_sample_name(image)[0], root.url) for image in added}
        known_origins = recall_origins(list(files.values()), origins).to_dict("index")
        for typed, image, row in zip(typed_names, images, rows.to_dict("records"), strict=True):
            settles = bool(row.pop("settles"))
            if image:
                decisions.append(Decision(image, compared_form(row["label"]), file.url, settles))
                origin = known_origins.get(files.get(image), {})
                earlier = changes.pop(image, origin)  # so that it moves to the end
                changes[image] = earlier | {
                    name: value for name, value in row.items() if value or name == "label"
                }
            elif row["label"] or is_in_collection_by_its_end(typed):
                lost.append(typed)
        if lost:
            raise BadInput(
                f"{file} names {counted(len(lost), 'image')} that cannot be found: {name_some(lost)}. Paths are "
                f"absolute, or start from {root}. If the files have moved, add --set collection.moved_to=FOLDER. "
                "If they are gone, take their rows out. A name that spans lines comes from a stray quotation mark."
            )

    new_images = [image for image in changes if image not in rows_of]
    rows_of |= {image: [len(table) + number] for number, image in enumerate(new_images)}
    by_row = {row: change for image, change in changes.items() for row in rows_of[image]}
    corrected = _with_changes(_with_new_rows(table, new_images), by_row, len(table))
    ungrouped = corrected["image"][len(table) :][corrected["group"] == ""]
    corrected.loc[ungrouped.index, "group"] = groups_by_folder(ungrouped, corrected["group"])
    disputed = find_disagreements(decisions)
    return Corrected(corrected, (describe_disagreements(disputed),) if disputed else (), disputed)


def _moved_paths(typed: str, folders: Sequence[str]) -> Iterator[str]:
    """Yield where an image may be now, keeping as much of the end of its path as possible."""
    parts = typed.replace("\\", "/").strip("/").split("/")
    for start in range(len(parts)):
        yield from ("/".join([folder.rstrip("/"), *parts[start:]]) for folder in folders)


def _with_new_rows(table: pd.DataFrame, images: Sequence[str]) -> pd.DataFrame:
    """Where the collection has a split of its own, new images train."""
    new_rows = pd.DataFrame({"image": pd.Series(images, dtype=str), "split": "train"})
    return pd.concat([table, new_rows.reindex(columns=table.columns, fill_value="")], ignore_index=True)


def _with_changes(table: pd.DataFrame, changes: dict[int, dict[str, str]], old_rows: int) -> pd.DataFrame:
    spellings = {compared_form(label): label for label in table["label"].unique()}
    changed = {name for change in changes.values() for name in change}
    columns = {
        name: table[name].tolist() if name in table else [""] * len(table)
        for name in sorted({"label", "reason", "correction", *changed})
    }
    for row, change in changes.items():
        typed = change["label"]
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
        for name, value in (change | {"label": label}).items():
            columns[name][row] = value or columns[name][row]
    return table.assign(**columns)


def describe_effects(table: pd.DataFrame) -> tuple[str, ...]:
    """Say what corrections did to a collection, and what that means for its estimate."""
    return tuple(_effects(table)) if "correction" in table else ()


def _effects(table: pd.DataFrame) -> Iterator[str]:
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
