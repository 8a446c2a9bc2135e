"""`collections/<id>`: a collection as it was checked and split for a run."""

from contextlib import suppress
from dataclasses import dataclass

import pandas as pd

from search_spaces.splits.split import split_manifest
from storage.fs.checksums import check_files, write_checksums
from storage.fs.paths import DamagedFile, StoragePath
from storage.fs.records import read_record, write_record
from storage.fs.tables import read_csv_as_text, read_parquet, write_csv, write_parquet
from storage.workspace.records import CollectionRecord


@dataclass(frozen=True)
class CollectionFolder:
    """Holds all that a report needs to know of a collection, so that the collection itself may change or go."""

    path: StoragePath

    def exists(self) -> bool:
        return (self.path / "split.csv").exists()

    def write(self, table: pd.DataFrame, excluded: pd.DataFrame, record: CollectionRecord) -> None:
        # The id is a hash of the table, so only damage makes it need writing twice.
        if not self._is_sound():
            write_parquet(self.path / "index.parquet", table.drop(columns="image_hash", errors="ignore"))
            write_csv(self.path / "split.csv", split_manifest(table))
            write_checksums(self.path, ["index.parquet", "split.csv"])
        write_csv(self.path / "excluded.csv", excluded)
        write_record(self.path / "collection.json", record)

    def _is_sound(self) -> bool:
        with suppress(DamagedFile):
            return check_files(self.path)
        return False

    def table(self) -> pd.DataFrame:
        return read_parquet(self.path / "index.parquet")

    def excluded(self) -> pd.DataFrame:
        table = read_csv_as_text(self.path / "excluded.csv")
        if list(table.columns) != ["image", "reason"]:
            raise DamagedFile.at(self.path / "excluded.csv", "it does not have the expected columns")
        return table

    def record(self) -> CollectionRecord | None:
        """Return how it was read and split. The first release did not write that down."""
        return read_record(self.path / "collection.json", CollectionRecord)
