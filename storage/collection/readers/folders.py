"""A folder per class, perhaps under the parts of a split or under camera stations."""

import posixpath
from collections import defaultdict
from dataclasses import replace

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.levels import NO_CLASS, find_levels, folders_at, part_named
from storage.collection.readers.listing import is_excluded, list_images
from storage.collection.readers.renderings import LEAST_PAIRED, RENDERING_FOLDER, find_renderings
from storage.collection.readers.table import Annotations
from storage.fs.paths import StoragePath

RENDERING = "a mask or another rendering of a photograph of the same name"
EXCLUDED = "matched by collection.exclude"
IN_NO_CLASS = "in no class's folder"


def photographs_in(folder: StoragePath, source: Source) -> tuple[list[str], dict[str, str]]:
    """List a folder's images, and apart from them those that are skipped, each with its reason."""
    images = pd.Series([name for name in list_images(folder) if "/" in name or "." in name], dtype=str)
    skipped = dict.fromkeys(images[is_excluded(images, source.listed("exclude"))], EXCLUDED)
    kept = [image for image in images.tolist() if image not in skipped]
    skipped |= dict.fromkeys(sorted(_renderings_among(kept, folder, source)), RENDERING)
    return [image for image in kept if image not in skipped], skipped


def _renderings_among(images: list[str], folder: StoragePath, source: Source) -> set[str]:
    """Find the masks and the like. A folder that stands among the classes is judged by the names of its files."""
    renderings = find_renderings(images, folder)
    paths = {image: image.split("/") for image in images}
    if not any(map(RENDERING_FOLDER.fullmatch, {name for path in paths.values() for name in path[:-1]})):
        return renderings
    try:
        level = find_levels(
            [path for image, path in paths.items() if image not in renderings], source.level, folder
        ).label
    except BadInput:
        return renderings
    stems = {
        image: posixpath.splitext(path[-1])[0] for image, path in paths.items() if len(path) == level + 2
    }
    marked = {image for image in stems if RENDERING_FOLDER.fullmatch(paths[image][level])}
    classes_of = defaultdict(set)
    for image in stems.keys() - marked - renderings:
        classes_of[stems[image]].add(paths[image][level])
    if not marked or len(set().union(*classes_of.values())) < 2:
        return renderings
    # Where classes number their files alike, a namesake in one of them says nothing.
    is_numbered_alike = 2 * sum(len(classes) > 1 for classes in classes_of.values()) > len(classes_of)
    paired = {image for image in marked if stems[image] in classes_of}
    if is_numbered_alike:
        return renderings - paired
    return (
        renderings | paired if len(paired) >= LEAST_PAIRED * len(marked) > len(classes_of) / 2 else renderings
    )


def read_folders(folder: StoragePath, source: Source) -> Annotations:
    """Label each image by the folder on its path that is at the level of the classes."""
    images, skipped = photographs_in(folder, source)
    if not images:
        raise BadInput(f"{folder} holds no images{' that collection.exclude leaves' if skipped else ''}.")
    return replace(label_by_folders(images, folder, source), skipped=skipped)


def label_by_folders(images: list[str], folder: StoragePath, source: Source) -> Annotations:
    """A folder such as `images` or `unlabelled` gives no label, unless the user has said that its level does."""
    paths = [name.split("/") for name in images]
    levels = find_levels(paths, source.level, folder)

    def folders(level: int) -> list[str]:
        return [path[level] if len(path) > level + 1 else "" for path in paths]

    table = pd.DataFrame({"image": images, "label": folders(levels.label)})
    if not source.level:
        no_classes = [name for name in table["label"].unique() if NO_CLASS.fullmatch(name)]
        table["label"] = table["label"].mask(table["label"].isin(no_classes), "")
    table["reason"] = pd.Series(IN_NO_CLASS, table.index).where(table["label"] == "", "")
    read_as = "a folder per class"
    columns = {}
    if levels.part is not None:
        table["split"] = [part_named(name) or "unused" for name in folders(levels.part)]
        read_as += f", under {', '.join(sorted(folders_at(paths, levels.part)))}"
    if levels.station is not None:
        table["group"] = folders(levels.station)
        columns["group"] = "station folders"
    notes = (levels.note,) if levels.note else ()
    return Annotations(table, folder, read_as, columns, notes, is_listed=True)
