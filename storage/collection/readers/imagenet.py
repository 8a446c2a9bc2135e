"""ImageNet as Kaggle ships it: `train/<synset>/`, and a flat `val/` with `LOC_val_solution.csv`."""

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.folders import list_images
from storage.collection.readers.reading import Reading
from storage.collection.readers.sheets import plain, read_sheet
from storage.fs.paths import StoragePath

SOLUTION = "LOC_val_solution.csv"
HEADERS = ["imageid", "predictionstring"]


def read_imagenet(place: StoragePath, source: Source) -> Reading:
    """Label images by synset. Labels sort in the order of the usual class indices."""
    folder = place if place.kind() == "directory" else place.parent
    nested = folder / "ILSVRC/Data/CLS-LOC"
    root = StoragePath(source.images_root) if source.images_root else nested if nested.exists() else folder
    sheet = read_sheet(folder / SOLUTION, lambda cells: sum(plain(cell) in HEADERS for cell in cells))
    if not set(HEADERS) <= set(map(plain, sheet.columns)):
        raise BadInput(f"{folder / SOLUTION} needs the columns ImageId and PredictionString.")
    files = {name.rpartition("/")[2].rpartition(".")[0]: name for name in list_images(root / "val")}
    rows = [
        (f"train/{name}", name.partition("/")[0], "train")
        for name in list_images(root / "train")
        if "/" in name
    ]
    for key, boxes in sheet.rename(columns=plain)[HEADERS].itertuples(index=False):
        if key := key.strip():
            rows.append((f"val/{files.get(key, key + '.JPEG')}", [*boxes.split(), ""][0], "val"))
    table = pd.DataFrame(rows, columns=["image", "label", "split"])
    return Reading(table, root, "ImageNet", {"label": f"folders under train, and {SOLUTION}"})
