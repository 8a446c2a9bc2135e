"""Benchmarks as they are shipped: ImageNet from Kaggle, lists of `<path> <label>`, NABirds and CUB-200-2011."""

import posixpath
import re
from collections.abc import Iterator

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.columns import images_root
from storage.collection.readers.listing import is_image_name, list_images
from storage.collection.readers.locating import holds_images, locate_images
from storage.collection.readers.proposals import Proposal, UnclearReading
from storage.collection.readers.sheets import header_key, read_sheet
from storage.collection.readers.table import Annotations, distinct_names, read_within_limit
from storage.fs.paths import StoragePath, decode_text

SOLUTION_FILE = "LOC_val_solution.csv"
SOLUTION_HEADERS = ["imageid", "predictionstring"]


def numbered_lines(path: StoragePath) -> list[tuple[int, str]]:
    """Return the lines that are not blank, with their numbers."""
    lines = decode_text(read_within_limit(path, header=0), path).splitlines()
    return [(number, text) for number, line in enumerate(lines, 1) if (text := line.strip())]


def read_list(path: StoragePath, source: Source) -> Annotations:
    """Split each line at its last space, since paths may hold spaces. More numbers are more columns."""
    lines = [
        (number, line) for number, line in numbered_lines(path) if not re.match(r"#(?!\S*\.\w+\s+\S+$)", line)
    ]
    root = images_root(path, source)
    rows = []
    for number, line in lines:
        image, *rest = line.rsplit(None, 1)
        label = rest[0] if rest else ""
        if label and not label.lstrip("-").isdigit() and source.form != "list":
            raise UnclearReading(
                f"{path}, line {number}: {line[:80]!r} is not a path and a class number.",
                [Proposal({"form": "list"}, "if the last word of each line is its label")],
                "A table needs a header row.",
            )
        rows.append((image, label))
    table = pd.DataFrame(rows, columns=["image", "label"], dtype=str)
    columns = [table["label"]]
    images = table["image"]
    while len(images) and images.str.contains(r"\s-?\d+$").all() and not holds_images(images, root):
        parts = images.str.rsplit(n=1, expand=True)
        images = parts[0]
        columns.insert(0, parts[1])
    if len(columns) > 1 and (holds_images(images, root) or images.map(is_image_name).all()):
        table = pd.DataFrame({"image": images, "label": _class_among(columns, path, source)})
    table["image"] = locate_images(table["image"], root, path)
    return Annotations(table, path.parent, "a list of paths and labels")


def _class_among(columns: list[pd.Series], path: StoragePath, source: Source) -> pd.Series:
    """Take the first column of numbers if each of the others follows from it, as a coarser rank does."""
    by_number = {str(number): column for number, column in enumerate(columns, start=2)}
    if source.columns.label in by_number:
        return by_number[source.columns.label]
    first = columns[0]
    if not first.is_unique and all(column.groupby(first).nunique().max() == 1 for column in columns):
        return first
    raise UnclearReading(
        f"{path} has {len(columns) + 1} columns, and it is not clear which has the class.",
        [Proposal({"columns.label": number}) for number, column in by_number.items() if not column.is_unique],
    )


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


def read_imagenet(path: StoragePath, source: Source) -> Annotations:
    """Label images by synset. Labels sort in the order of the usual class indices."""
    folder = path.folder()
    root = _images_root(folder, source)
    training_images = [name for name in list_images(root / "train") if "/" in name]
    rows = [(f"train/{name}", name.partition("/")[0], "train") for name in training_images]
    val_files = {posixpath.splitext(posixpath.basename(name))[0]: name for name in list_images(root / "val")}
    for image_id, synset in _read_solution(folder / SOLUTION_FILE):
        file = val_files.get(image_id, f"{image_id}.JPEG")
        rows.append((f"val/{file}", synset, "val"))
    table = pd.DataFrame(rows, columns=["image", "label", "split"])
    return Annotations(table, root, "ImageNet", {"label": f"folders under train, and {SOLUTION_FILE}"})


def _images_root(folder: StoragePath, source: Source) -> StoragePath:
    if source.images_root:
        return StoragePath(source.images_root)
    nested = folder / "ILSVRC/Data/CLS-LOC"
    return nested if nested.exists() else folder


def _read_solution(file: StoragePath) -> Iterator[tuple[str, str]]:
    """Yield each validation image's id and synset. The synset is the first word of its list of boxes."""
    sheet = read_sheet(file, lambda cells: sum(header_key(cell) in SOLUTION_HEADERS for cell in cells))
    sheet = sheet.rename(columns=header_key)
    if not set(SOLUTION_HEADERS) <= set(sheet.columns):
        raise BadInput(f"{file} needs the columns ImageId and PredictionString.")
    for image_id, boxes in sheet[SOLUTION_HEADERS].itertuples(index=False):
        words = boxes.split()
        if image_id.strip():
            yield image_id.strip(), words[0] if words else ""
