"""`longtail split`: the split as a manifest."""

from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.cautions import collection_warnings
from orchestrator.console import say, show
from orchestrator.loading import load_options, open_collection
from search_spaces.errors import BadInput
from search_spaces.shapes.subsets import SplitIndex
from storage.fs.paths import StoragePath, resolve_path
from storage.fs.tables import write_csv, write_parquet


def write_split(
    path: str, output: str, flags: Mapping[str, Any], overrides: Sequence[str], annotations_only: bool
) -> None:
    """Write `image,label,group,split` for every usable image."""
    header = load_options(path, overrides, {f"split.{key}": value for key, value in flags.items()})
    file, source = StoragePath(resolve_path(output)), header.collection
    if file.url in (source.path, source.train, source.val, source.test):
        raise BadInput(f"{output} is the collection itself, and is left as it is. Name another file with -o.")
    if file.name.lower().endswith((".xlsx", ".json", ".jsonl")):
        raise BadInput(f"{output}: a split is written as CSV, or as Parquet if the name ends in .parquet.")
    collection, table = open_collection(header, annotations_only)
    for warning in collection_warnings(collection, SplitIndex(table, header.split)):
        say(f"Note: {warning}")
    write = write_parquet if file.name.endswith(".parquet") else write_csv
    write(file, table[["image", "label", "group", "split"]].astype(str))
    counts = ", ".join(f"{count:,} {part}" for part, count in table["split"].value_counts(sort=False).items())
    show(f"Wrote {output}: {counts}.")
    if file.parent != collection.root:
        show(f"To use it as a collection, set collection.images_root to {collection.root}")
