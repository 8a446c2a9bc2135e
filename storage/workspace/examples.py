"""A few images of each class to compare with. The workspace has small copies, so the collection may move or go."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from storage.cache.images import load_thumbnail, originals_of, thumbnail_file
from storage.fs.paths import StoragePath
from storage.fs.tables import read_parquet, write_parquet
from storage.workspace.layout import Workspace

EXAMPLES_FILE = "examples.parquet"
EXAMPLES_PER_CLASS = 4
MOST_COPIED = 1200


@dataclass(frozen=True)
class Examples:
    """`table` has the `image`, `label` and `digest` of images under `root`, the best examples first."""

    table: pd.DataFrame
    root: StoragePath
    workspace: Workspace

    @classmethod
    def recall(cls, workspace: Workspace, collection_id: str, root: StoragePath) -> "Examples":
        """Take those that `fit` kept of a collection, or else its first images."""
        folder = workspace.collection(collection_id)
        with suppress(OSError):
            return cls(read_parquet(folder.path / EXAMPLES_FILE), root, workspace)
        return cls(folder.table(), root, workspace)

    def keep(self, collection_id: str) -> None:
        """Write the list down, and copy the first of each class before the second of any."""
        table = self.table[["image", "label", "digest"]].groupby("label").head(EXAMPLES_PER_CLASS)
        write_parquet(self.workspace.collection(collection_id).path / EXAMPLES_FILE, table)
        by_turn = table.iloc[np.argsort(table.groupby("label").cumcount().to_numpy(), kind="stable")]
        for original in originals_of(by_turn[:MOST_COPIED]):
            if not thumbnail_file(self.workspace.cache, original).exists():
                load_thumbnail(self.workspace.cache, self.root, original)

    def pictures(self, labels: set[str], without: set[str]) -> list[tuple[str, str, np.ndarray]]:
        """List the label, the digest and the pixels of these classes' examples, `without` some digests."""
        table = self.table[self.table["label"].isin(labels) & ~self.table["digest"].isin(without)]
        table = table.groupby("label").head(EXAMPLES_PER_CLASS)
        loaded = [
            load_thumbnail(self.workspace.cache, self.root, original) for original in originals_of(table)
        ]
        rows = zip(table["label"], table["digest"], loaded, strict=True)
        return [(label, digest, pixels) for label, digest, pixels in rows if pixels is not None]
