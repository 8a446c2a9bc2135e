"""Lists of `<path> <label>`, as ImageNet-LT and Places-LT ship them."""

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.columns import images_root
from storage.collection.readers.locating import locate_images
from storage.collection.readers.table import Annotations, read_within_limit
from storage.fs.paths import StoragePath, decode_text


def numbered_lines(path: StoragePath) -> list[tuple[int, str]]:
    """Return the lines that are not blank, with their numbers."""
    lines = decode_text(read_within_limit(path, header=0), path).splitlines()
    return [(number, text) for number, line in enumerate(lines, 1) if (text := line.strip())]


def read_list(path: StoragePath, source: Source) -> Annotations:
    """Split each line at its last space, since paths may hold spaces."""
    rows = []
    for number, line in numbered_lines(path):
        image, *rest = line.rsplit(None, 1)
        label = rest[0] if rest else ""
        if label and not label.lstrip("-").isdigit() and source.form != "list":
            raise BadInput(
                f"{path}, line {number}: {line[:80]!r} is not a path and a class number. Give a table a header "
                "row, or set collection.form: list if the last word of each line is its label."
            )
        rows.append((image, label))
    table = pd.DataFrame(rows, columns=["image", "label"])
    table["image"] = locate_images(table["image"], images_root(path, source), path)
    return Annotations(table, path.parent, "a list of paths and labels")
