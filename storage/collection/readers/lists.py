"""Lists of `<path> <label>`, as ImageNet-LT and Places-LT ship them."""

import pandas as pd

from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.readers.reading import Reading, read_within_limit
from storage.fs.paths import StoragePath, decode_text


def numbered_lines(place: StoragePath) -> list[tuple[int, str]]:
    """Return the lines that are not blank, with their numbers."""
    lines = decode_text(read_within_limit(place, header=0), place).splitlines()
    return [(number, text) for number, line in enumerate(lines, 1) if (text := line.strip())]


def read_list(place: StoragePath, source: Source) -> Reading:
    """Split each line at its last space, since paths may hold spaces."""
    lines = numbered_lines(place)
    pairs = [line.rsplit(None, 1) for _, line in lines]
    for (number, line), pair in zip(lines, pairs, strict=True):
        if len(pair) == 2 and not pair[1].lstrip("-").isdigit() and source.form != "list":
            raise BadInput(
                f"{place}, line {number}: {line[:80]!r} is not a path and a class number. Give a table a header "
                "row, or set collection.form: list if the last word of each line is its label."
            )
    table = pd.DataFrame([[*pair, ""][:2] for pair in pairs], columns=["image", "label"])
    return Reading(table, place.parent, "a list of paths and labels")
