"""Lists of `<path> <label>`, as ImageNet-LT and Places-LT ship them."""

import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.study import Source
from storage.files import Place, decode_text
from storage.readers.reading import Reading, read_within_limit


def numbered_lines(place: Place) -> list[tuple[int, str]]:
    """Return the lines that are not blank, with their numbers."""
    lines = decode_text(read_within_limit(place, header=0), place).splitlines()
    return [(number, text) for number, line in enumerate(lines, 1) if (text := line.strip())]


def read_list(place: Place, source: Source) -> Reading:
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
