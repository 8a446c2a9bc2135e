"""`longtail split`: the split as a manifest."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.planning.cautions import collection_warnings
from orchestrator.planning.collection import apply_split, protecting_sites, read_collection
from orchestrator.planning.loading import load_options
from orchestrator.terminal import show
from search_spaces.config.study_file import parse_overrides
from search_spaces.errors import BadInput
from search_spaces.splits.split import split_manifest
from storage.fs.paths import StoragePath, resolve_path
from storage.fs.tables import write_csv, write_parquet

log = logging.getLogger("longtail.split")


def write_split(
    path: str, output: str, flags: Mapping[str, Any], overrides: Sequence[str], annotations_only: bool
) -> None:
    """Write `image,label,group,split` for every usable image, or `fold` in place of `split`."""
    settings = load_options(path, overrides, flags)
    source = settings.collection
    file = StoragePath(resolve_path(output))
    if file.url in (source.path, source.train, source.val, source.test):
        raise BadInput(f"{output} is the collection itself, and is left as it is. Name another file with -o.")
    if file.ending in ("xlsx", "json", "jsonl"):
        raise BadInput(f"{output}: a split is written as CSV, or as Parquet if the name ends in .parquet.")
    user_keys = {key for key, value in flags.items() if value is not None} | set(parse_overrides(overrides))
    unsplit = read_collection(settings, annotations_only)
    collection = apply_split(unsplit, protecting_sites(settings.split, unsplit, user_keys))
    for warning in collection_warnings(collection):
        log.warning("Note: %s", warning)
    write = write_parquet if file.ending == "parquet" else write_csv
    write(file, split_manifest(collection.table).astype(str))
    counts = collection.table["split"].value_counts(sort=False)
    parts = ", ".join(f"{count:,} {part}" for part, count in counts.items())
    if settings.split.folds:
        tested = int(collection.index.is_tested.sum())
        parts = (
            f"{len(collection.index.folds)} folds, which test {tested:,} of {len(collection.table):,} images"
        )
    show(f"Wrote {output}: {parts}.")
    if file.parent != collection.root:
        show(f"To use it as a collection, set collection.images_root to {collection.root}")
