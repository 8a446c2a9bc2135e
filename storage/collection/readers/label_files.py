"""A folder of images: whether its label files or the names of its folders give the classes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from search_spaces.wording import name_some
from storage.collection.readers.beside import FileBeside, Reader, files_beside
from storage.collection.readers.folders import label_by_folders, photographs_in
from storage.collection.readers.levels import UNLABELLED_FOLDER, part_named
from storage.collection.readers.proposals import Proposal, UnclearReading
from storage.collection.readers.table import HINT, OTHER_GROUP, Annotations, join_parts
from storage.fs.paths import StoragePath

# Label files overrule the folders if they label this share of the images, and disagree on more than that share.
LEAST_COVERAGE = 0.5
MOST_DISAGREEMENT = 0.1
BY_FOLDERS = Proposal({"form": "folders"}, "to go by the folders")
NEARLY = 0.9
READ = "read"
MOST_FOLDERS_NAMED = 8


def read_folder(folder: StoragePath, source: Source, read: Reader) -> Annotations:
    """Take the label files, unless the folders are classes and the files say the same or cover little."""
    images, skipped = photographs_in(folder, source)
    files = list(files_beside(folder, images, source, read))
    by_folders = None
    proposals: list[Proposal] = []
    why_not = f"{folder} has no labels: it has no class folders." if images else f"{folder} holds no images."
    try:
        by_folders = label_by_folders(images, folder, source) if images else None
    except BadInput as problem:
        why_not = str(problem)
        proposals += getattr(problem, "proposals", ())

    labelled = [file for file in files if file.has_labels]
    if by_folders and by_folders.table["label"][by_folders.table["label"] != ""].nunique() > 1:
        classes = by_folders.table.set_index("image")["label"]
        labelled = [
            file for file in labelled if _disagree(file.rows["label"], file.rows["image"].map(classes))
        ]
        if _coverage(labelled, images) < LEAST_COVERAGE:
            _refuse_if_a_file_may_know_better(files, classes, folder)
            return replace(_with_what_files_add(by_folders, files), skipped=skipped)
    # Of several files, those that find their images count. Their images may also be links, or not be here yet.
    labelled = [file for file in labelled if _coverage([file], images)] or labelled
    if labelled:
        return _from_label_files(labelled, files, images, skipped, folder)
    problems = [
        file
        for file in sorted(
            files, key=lambda file: (not _concerns_the_images(file, images), -_coverage([file], images))
        )
        if file.problem
    ]
    if problems:
        ways = _ways_to_read(problems, images, folder)
        if _concerns_the_images(
            problems[0], images
        ):  # then the folders, which may be its shards, are not the cause
            raise UnclearReading(problems[0].problem, [*ways, *proposals])
        raise UnclearReading(f"{why_not} {problems[0].problem}", [*proposals, *ways])
    if by_folders and (by_folders.table["label"] != "").any():
        return replace(by_folders, skipped=skipped)
    if len(files) == 1 and files[0].reading:
        return files[0].reading
    raise UnclearReading(why_not, proposals)


def _coverage(files: Sequence[FileBeside], images: Sequence[str]) -> float:
    named = {image for file in files for image in file.rows["image"].tolist()}
    return len(named.intersection(images)) / max(1, len(images)) if named else 0.0


def _concerns_the_images(file: FileBeside, images: Sequence[str]) -> bool:
    return file.names_images or _coverage([file], images) >= LEAST_COVERAGE


def _disagree(labels: pd.Series, by_folder: pd.Series) -> bool:
    """Say whether two labellings divide the images differently, whatever they call the classes."""
    both = pd.DataFrame({"label": labels, "by_folder": by_folder.astype(str).fillna("")})
    both = both[(both != "").all(axis=1)]
    folder_names = set(both["by_folder"].str.casefold())
    # Folders that bear the file's own labels are classes, and moving an image between them is how it is relabelled.
    if 2 * len(folder_names & set(both["label"].str.casefold())) >= len(folder_names):
        return False
    counts = both.groupby(["label", "by_folder"]).size()
    agreeing = min(counts.groupby(level=level).max().sum() for level in ("label", "by_folder"))
    return bool(agreeing < (1 - MOST_DISAGREEMENT) * len(both))


def _refuse_if_a_file_may_know_better(
    files: Sequence[FileBeside], classes: pd.Series, folder: StoragePath
) -> None:
    """A file about these images whose labels could not be told is a second plausible reading."""
    for file in files:
        if file.has_labels or not _concerns_the_images(file, classes.index.tolist()):
            continue
        by_folder = file.rows["image"].map(classes)
        likely = file.could_be_labels
        columns = (
            [*likely.items(), *file.reading.spare_columns.reset_index(drop=True).items()]
            if file.reading
            else []
        )
        if not file.reading or (
            len(likely.columns) and all(_disagree(values, by_folder) for _, values in columns)
        ):
            raise UnclearReading(
                f"The folders {name_some(sorted(set(classes) - {''}), 3)} could be the classes, but {file.name} may "
                f"have others. {file.problem}".strip(),
                [*file.ways_to_read(folder), BY_FOLDERS],
            )


def _with_what_files_add(by_folders: Annotations, files: Sequence[FileBeside]) -> Annotations:
    """Take from the files the labels of images in no class's folder, and each image's origin and reason."""
    table = by_folders.table.copy()
    classes = set(table["label"]) - {""}
    columns = dict(by_folders.columns)
    fates = {}
    for file in files:
        rows = file.rows
        if file.reading and not file.has_labels:
            spare = file.reading.spare_columns.reset_index(drop=True)
            rows = rows.assign(
                label=next((values for _, values in spare.items() if values.isin(classes).all()), "")
            )
        rows = rows.drop_duplicates("image").set_index("image").reindex(table["image"]).set_axis(table.index)
        is_named = rows["label"].notna()
        if file.reading is None or not is_named.any():
            fates[file.name] = "it names none of the images" if file.reading else "its form is not read"
            continue
        fates[file.name] = READ
        gains_label = (table["label"] == "") & rows["label"].isin(classes)
        table.loc[gains_label, ["label", "reason"]] = rows[gains_label].assign(reason="")[["label", "reason"]]
        header = file.reading.columns.get("group")
        if header and columns.setdefault("group", header) != header:
            rows = rows.rename(columns={"group": OTHER_GROUP + header})
        for name in (name for name in rows if name.startswith(("group", "reason", "time", "burst", HINT))):
            own = table.get(name, pd.Series("", table.index, dtype=str))
            table[name] = own.where(own != "", rows[name].fillna(""))
    notes = tuple(
        f"The classes are the folders' names. For the labels of {file.name}, give that file as the collection."
        for file in files[:3]
        if file.has_labels and fates[file.name] == READ and not set(file.rows["label"]) <= {*classes, ""}
    )
    return replace(by_folders, table=table, columns=columns, notes=by_folders.notes + notes, files=fates)


def _from_label_files(
    labelled: Sequence[FileBeside],
    files: Sequence[FileBeside],
    images: Sequence[str],
    skipped: dict[str, str],
    folder: StoragePath,
) -> Annotations:
    reading = _join_label_files(labelled, folder, _ways_to_read(files, images, folder))
    names = ", ".join(file.name for file in labelled[:8])
    named = {image for file in labelled for image in file.rows["image"].tolist()}
    or_by_folders = (
        " To go by the folders, set collection.form: folders."
        if len({image.rpartition("/")[0] for image in images}) > 1
        else ""
    )
    unnamed = [image for image in images if image not in named]
    unexplained = [
        image for image in unnamed if not any(map(UNLABELLED_FOLDER.fullmatch, image.split("/")[:-1]))
    ]
    if len(unexplained) > max(len(images) - len(unnamed), 0) and reading.root.local == folder.local:
        raise UnclearReading(
            f"{len(unexplained):,} of the {len(images):,} images under {folder} are not named in {names}, such as "
            f"{name_some(unexplained, 3)}.",
            [Proposal(labelled[0].settings(folder), "if that is right")] * (len(labelled) == 1)
            + [Proposal({"exclude": _folders_of(unexplained, named)}, "to skip the others"), BY_FOLDERS],
        )
    fates = {file.name: file.problem or "it has no labels for these images" for file in files}
    return replace(
        reading,
        notes=(f"The labels are those of {names}.{or_by_folders}", *reading.notes),
        skipped={image: why for image, why in skipped.items() if image not in named}
        | dict.fromkeys(unnamed, "named in no label file"),
        files=fates | {file.name: READ for file in labelled},
    )


def _ways_to_read(files: Sequence[FileBeside], images: Sequence[str], folder: StoragePath) -> list[Proposal]:
    """Propose the files that name the most images."""
    coverage = {file.name: _coverage([file], images) for file in files}
    fullest = [file for file in files if coverage[file.name] >= NEARLY * max(coverage.values())]
    return [way for file in fullest for way in file.ways_to_read(folder)]


def _folders_of(images: Sequence[str], but_not_those_of: set[str]) -> tuple[str, ...]:
    folders = {image.rpartition("/")[0] for image in images} - {
        image.rpartition("/")[0] for image in but_not_those_of
    }
    return tuple(sorted(filter(None, folders))[:MOST_FOLDERS_NAMED])


def _join_label_files(
    files: Sequence[FileBeside], folder: StoragePath, ways: Sequence[Proposal]
) -> Annotations:
    """Take the one file, or one for each part. A part may come in numbered shards."""
    readings = {file.name: file.reading for file in files if file.reading}
    if len(readings) == 1:
        return next(iter(readings.values()))
    by_part: dict[str, list[str]] = defaultdict(list)
    for name in readings:
        words = [*name.split("/")[:-1], *re.split(r"[\W_]", StoragePath(name).name)]
        by_part[next(filter(None, map(part_named, words)), "")].append(name)
    if "" in by_part or any(
        len({re.sub(r"-\d+-of-\d+.*", "", name) for name in own}) > 1 for own in by_part.values()
    ):
        by_name: dict[str, str] = {}
        for part in ("train", "val", "test"):
            for file in [file for file in files if file.name in by_part.get(part, ())][:1]:
                by_name |= file.settings(folder, part)
        raise UnclearReading(
            f"{folder} has several files that could hold its labels: {name_some(list(readings))}.",
            [*ways, *[Proposal(by_name, "for a split")] * ("train" in by_name and len(by_part) > 1)],
            "If each has one image's boxes, convert them to COCO.",
        )
    parts = {
        part: replace(readings[own[0]], table=pd.concat([readings[name].table for name in own]))
        for part in ("train", "val", "test")
        if (own := by_part.get(part))
    }
    return join_parts(parts)
