"""ImageNet as Kaggle ships it: `train/<synset>/`, and a flat `val/` with `LOC_val_solution.csv`."""

import posixpath
from collections.abc import Iterator

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.listing import list_images
from storage.collection.readers.sheets import header_key, read_sheet
from storage.collection.readers.table import Annotations
from storage.fs.paths import StoragePath

SOLUTION_FILE = "LOC_val_solution.csv"
SOLUTION_HEADERS = ["imageid", "predictionstring"]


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
