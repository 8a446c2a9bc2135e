"""A folder per class, perhaps under the parts of a split or under camera stations."""

from dataclasses import replace

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.levels import NO_CLASS, find_levels, folders_at, part_named
from storage.collection.readers.listing import is_excluded, list_images
from storage.collection.readers.renderings import find_renderings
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
    skipped |= dict.fromkeys(sorted(find_renderings(kept, folder)), RENDERING)
    return [image for image in kept if image not in skipped], skipped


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
