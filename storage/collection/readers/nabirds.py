"""The text files of NABirds and CUB-200-2011."""

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.lists import numbered_lines
from storage.collection.readers.table import Annotations, distinct_names
from storage.fs.paths import StoragePath


def read_nabirds(path: StoragePath, source: Source) -> Annotations:
    """Join the files on each image's id."""
    folder = path.folder()
    paths = _read_pairs(folder / "images.txt")
    class_ids = _read_pairs(folder / "image_class_labels.txt")
    names = _read_pairs(folder / "classes.txt")
    photographers = _read_pairs(folder / "photographers.txt")
    in_train = _read_pairs(folder / "train_test_split.txt")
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
    return Annotations(table, folder / "images", "NABirds or CUB text files", columns)


def _read_pairs(path: StoragePath) -> dict[str, str]:
    """Read lines of an id and a value, split at the first space. A file that is absent has none."""
    pairs: dict[str, str] = {}
    if not path.exists():
        return pairs
    for number, line in numbered_lines(path):
        key, *rest = line.split(None, 1)
        value = rest[0] if rest else ""
        if pairs.setdefault(key, value) != value:
            raise BadInput(f"{path}, line {number}: {key} is listed twice, with different values.")
    return pairs
