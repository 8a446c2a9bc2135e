"""The text files of NABirds and CUB-200-2011."""

from collections import Counter

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.lists import numbered_lines
from storage.collection.readers.reading import Reading
from storage.fs.paths import StoragePath


def read_nabirds(place: StoragePath, source: Source) -> Reading:
    """Join the files on each image's id."""
    folder = place if place.kind() == "directory" else place.parent
    paths, class_ids, names, photographers, in_train = (
        _pairs(folder / f"{name}.txt")
        for name in ("images", "image_class_labels", "classes", "photographers", "train_test_split")
    )
    if not paths:
        raise BadInput(f"{folder} has no images.txt, which the NABirds form needs.")
    labels = distinct_names({key: names.get(key, key) for key in set(class_ids.values())})
    table = pd.DataFrame(
        {
            "image": list(paths.values()),
            "label": [labels.get(class_ids.get(key, ""), "") for key in paths],
            "group": [photographers.get(key, "") for key in paths],
        }
    )
    columns = {"image": "images.txt", "label": "image_class_labels.txt"}
    if photographers:
        columns["group"] = "photographers.txt"
    if in_train:
        table["split"] = [{"1": "train", "0": "test"}.get(in_train.get(key, ""), "unused") for key in paths]
        columns["split"] = "train_test_split.txt"
    return Reading(table, folder / "images", "NABirds or CUB text files", columns)


def distinct_names(names: dict[str, str]) -> dict[str, str]:
    """Add the id to each name that two classes share, so that they stay two classes."""
    uses = Counter(names.values())
    return {key: name if uses[name] == 1 else f"{name} ({key})" for key, name in names.items()}


def _pairs(place: StoragePath) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for number, line in numbered_lines(place) if place.exists() else []:
        key, value = [*line.split(None, 1), ""][:2]
        if pairs.setdefault(key, value) != value:
            raise BadInput(f"{place}, line {number}: {key} is listed twice, with different values.")
    return pairs
