"""A folder that has label files in it: whether they or the names of its folders give the classes."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.folders import read_folders
from storage.collection.readers.levels import part_named
from storage.collection.readers.table import Annotations, join_parts
from storage.fs.paths import StoragePath

# One text file beside each image, as YOLO has them, is no label file of ours.
MOST_FILES_TRIED = 400
# Label files overrule the folders if they label this share of the images, and disagree on more than that share.
LEAST_COVERAGE = 0.5
MOST_DISAGREEMENT = 0.1


def choose_reading(
    folder: StoragePath,
    files: Sequence[StoragePath],
    read: Callable[[StoragePath], Annotations],
    source: Source,
) -> Annotations:
    """Take the label files, unless the folders are classes and the files say the same or cover little."""
    readings: dict[StoragePath, Annotations] = {}
    problems: list[BadInput] = []
    for file in files[:MOST_FILES_TRIED]:
        try:
            readings[file] = read(file)
        except BadInput as problem:
            problems.append(problem)
    labelled = {file: reading for file, reading in readings.items() if _has_classes(reading)}
    by_folders = None
    why_not_folders = f"{folder} has no class folders."
    try:
        by_folders = read_folders(folder, source)
    except BadInput as problem:
        why_not_folders = str(problem)

    if by_folders and _has_classes(by_folders):
        compared = {file: _beside_folders(reading, by_folders, folder) for file, reading in labelled.items()}
        labelled = {file: labelled[file] for file, both in compared.items() if _disagree(both)}
        covered = {image for file in labelled for image in compared[file]["image"]}
        if len(covered) < LEAST_COVERAGE * len(by_folders.table):
            return replace(by_folders, notes=by_folders.notes + _notes_on_unread(files, readings, folder))
    if labelled:
        return _join_label_files(labelled, folder)
    if len(files) == 1 and problems:
        raise problems[0]
    if by_folders and not problems:
        return by_folders
    if len(readings) == 1 and not problems:
        return next(iter(readings.values()))
    cause = f" For example: {problems[0]}" if problems else ""
    raise BadInput(f"{why_not_folders} None of {_names(files, folder)} gives labels.{cause}")


def _has_classes(annotations: Annotations) -> bool:
    return len(set(annotations.table.get("label", ())) - {""}) > 1


def _beside_folders(reading: Annotations, by_folders: Annotations, folder: StoragePath) -> pd.DataFrame:
    """List the images that both readings have, with the `label` of a file and the one `by_folder`."""
    prefix = f"{reading.root.url}/".removeprefix(f"{folder.url}/")
    images = (
        reading.table["image"]
        .str.replace("\\", "/", regex=False)
        .str.replace(r"^(file://|\./)", "", regex=True)
    )
    images = images.where(images.str.startswith("/"), prefix + images).str.removeprefix(f"{folder.url}/")
    in_file = pd.DataFrame({"image": images, "label": reading.table["label"]})
    in_folders = by_folders.table[["image", "label"]].rename(columns={"label": "by_folder"})
    return in_file[in_file["label"] != ""].merge(in_folders, on="image")


def _disagree(both: pd.DataFrame) -> bool:
    """Say whether two labellings group the images differently, whatever they call the classes."""
    folder_names = set(both["by_folder"].str.casefold())
    # Folders that bear the file's own labels are classes, and moving an image between them is how it is relabelled.
    if 2 * len(folder_names & set(both["label"].str.casefold())) >= len(folder_names):
        return False
    counts = both.groupby(["label", "by_folder"]).size()
    agreeing = min(counts.groupby(level=level).max().sum() for level in ("label", "by_folder"))
    return bool(agreeing < (1 - MOST_DISAGREEMENT) * len(both))


def _join_label_files(readings: Mapping[StoragePath, Annotations], folder: StoragePath) -> Annotations:
    """Take the one file, or one for each part. A part may come in numbered shards."""
    names = _names(list(readings), folder, ", ")
    note = f"The labels are those of {names}. To go by folders instead, set collection.form: folders."
    if len(readings) == 1:
        (reading,) = readings.values()
        return replace(reading, notes=(note, *reading.notes))
    by_part: dict[str, list[StoragePath]] = defaultdict(list)
    for file in readings:
        words = [file.parent.name] if file.parent != folder else []
        parts = [part_named(word) for word in words + re.split(r"[\W_]", file.name)]
        by_part[next(filter(None, parts), "")].append(file)
    shard_names = [{re.sub(r"-\d+-of-\d+.*", "", file.url) for file in files} for files in by_part.values()]
    if "" in by_part or any(len(names) > 1 for names in shard_names):
        raise BadInput(
            f"{folder} could be read from {_names(list(readings), folder)}. "
            "Give one as collection.path, or several as collection.train, val and test."
        )
    parts_read: dict[str, Annotations] = {
        part: replace(
            readings[by_part[part][0]], table=pd.concat([readings[file].table for file in by_part[part]])
        )
        for part in ("train", "val", "test")
        if part in by_part
    }
    joined = join_parts(parts_read)
    return replace(joined, notes=(note, *joined.notes))


def _names(files: Sequence[StoragePath], folder: StoragePath, separator: str = " or ") -> str:
    return separator.join(file.url.removeprefix(f"{folder.url}/") for file in files[:8])


def _notes_on_unread(
    files: Sequence[StoragePath], readings: Mapping[StoragePath, Annotations], folder: StoragePath
) -> tuple[str, ...]:
    tables = [
        file
        for file in files
        if file.ending not in ("txt", "zip", "json") or (file in readings and _has_classes(readings[file]))
    ]
    if not tables:
        return ()
    names = _names(tables, folder, ", ")
    return (f"{names} in it was not read. If it has labels or groups, give that file as the collection.",)
