"""`longtail split`: the split as a manifest."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.planning.collection import read_and_split
from orchestrator.planning.loading import load_options
from orchestrator.planning.warnings import collection_warnings
from orchestrator.terminal import show
from search_spaces.config.study import SOURCE_PATH_KEYS
from search_spaces.errors import BadInput
from search_spaces.splits.split import split_manifest
from search_spaces.wording import counted
from storage.collection.readers.listing import is_image_name
from storage.fs.outputs import OutputFile
from storage.fs.paths import StoragePath, resolve_path
from storage.fs.tables import csv_text, parquet_bytes

log = logging.getLogger("longtail.split")


def write_split(
    path: str,
    output: str,
    flags: Mapping[str, Any],
    overrides: Sequence[str],
    annotations_only: bool,
    force: bool = False,
) -> None:
    """Write `image,label,group,split` for every usable image, or `fold` in place of `split`."""
    settings = load_options(path, overrides, flags)
    source = settings.collection
    file = StoragePath(resolve_path(output))

    if file.ending in ("xlsx", "json", "jsonl"):
        raise BadInput(f"{output}: a split is written as CSV, or as Parquet if the name ends in .parquet.")
    collection = read_and_split(settings, annotations_only)
    for warning in collection_warnings(collection):
        log.warning("Note: %s", warning)
    manifest = split_manifest(collection.table).astype(str)
    target = OutputFile(output)
    named = [getattr(source, key) for key in SOURCE_PATH_KEYS if key != "images_root"]
    named += source.correction_files
    images = (
        (collection.root / image).url for image in [*collection.table["image"], *collection.excluded["image"]]
    )
    inputs = itertools.chain(named, images if is_image_name(target.path.name) else [])
    target.check(inputs, force)
    target.write([parquet_bytes(manifest) if file.ending == "parquet" else csv_text(manifest).encode()])
    counts = collection.table["split"].value_counts(sort=False)
    parts = ", ".join(f"{count:,} {part}" for part, count in counts.items())
    if settings.split.folds:
        tested = int(collection.index.is_tested.sum())
        folds = counted(len(collection.index.folds), "fold")
        parts = f"{folds}, which test {tested:,} of {len(collection.table):,} images"
    show(f"Wrote {output}: {parts}.")
    if file.parent != collection.root:
        show(f"To use it as a collection, set collection.images_root to {collection.root}")
