"""The workspace: the folder or bucket that holds all that a study has produced."""

import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import pandas as pd

from search_spaces.errors import BadInput
from search_spaces.splits.split import split_manifest
from storage.fs.checksums import check_files, write_checksums
from storage.fs.paths import REMOTE_THREADS, DamagedFile, StoragePath
from storage.fs.records import read_record, write_record
from storage.fs.tables import read_csv_as_text, read_parquet, write_csv, write_parquet
from storage.workspace.records import (
    CollectionRecord,
    RelatedRecord,
    SearchRecord,
    SelectionMetric,
    TrialResult,
    WorkspaceRecord,
)
from storage.workspace.trial_folder import TrialFolder

FORMAT = 1
OWN_FOLDERS = {"backbones", "cache", "collections", "report", "searches", "studies", "trials"}
# Any of these shows that a folder is a workspace, even if it has lost its `workspace.json`.
OWN_FILES = ("logs/longtail.log", "cache/digests.parquet", "report/searches.csv")
WORKSPACE_FILE = "workspace.json"
FIT_RECORD_FILE = "fit.json"
STUDY_AS_RUN = "study-as-run.yaml"


@dataclass(frozen=True)
class CollectionFolder:
    """Holds all that a report needs to know of a collection, so that the collection itself may change or go."""

    path: StoragePath

    def exists(self) -> bool:
        return (self.path / "split.csv").exists()

    def write(self, table: pd.DataFrame, excluded: pd.DataFrame, record: CollectionRecord) -> None:
        # The id is a hash of the table, but for the full paths of the images that corrections add.
        is_corrected = "correction" in table
        if is_corrected or not self._is_intact():
            stored = table if is_corrected else table.drop(columns="image_hash", errors="ignore")
            write_parquet(self.path / "index.parquet", stored)
            write_csv(self.path / "split.csv", split_manifest(table))
            write_checksums(self.path, ["index.parquet", "split.csv"])
        write_csv(self.path / "excluded.csv", excluded)
        write_record(self.path / "collection.json", record)

    def _is_intact(self) -> bool:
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
        return read_record(self.path / "collection.json", CollectionRecord)


def check_format(found: object, path: StoragePath, newest: int = FORMAT) -> None:
    """Refuse what a newer Longtail wrote."""
    if not isinstance(found, int) or found > newest:
        raise BadInput(
            f"{path} has format version {found}, and this Longtail reads up to {newest}. Upgrade it."
        )


@dataclass(frozen=True)
class Workspace:
    """The layout of a workspace."""

    path: StoragePath

    @classmethod
    def open(cls, url: str, create: bool = False) -> "Workspace":
        """Check a workspace's format, and start one if asked to."""
        path = StoragePath(url)
        if path.is_file():
            raise BadInput(f"The workspace {path} is a file. Give a folder.")
        workspace = cls(path)
        record = workspace.record()
        has_lost_its_record = record is None and any((path / name).exists() for name in OWN_FILES)
        foreign = sorted(OWN_FOLDERS.intersection(path.names()))
        if record is None and foreign and not has_lost_its_record:
            raise BadInput(f"{path} is not a workspace, and already has {', '.join(foreign)}. Give another.")
        if has_lost_its_record or (create and not (record and record.id)):
            record = WorkspaceRecord(format=FORMAT, id=uuid.uuid4().hex, select_by=workspace.select_by())
            try:
                write_record(path / WORKSPACE_FILE, record)
            except FileNotFoundError as error:
                raise BadInput(f"The workspace {path} cannot be made: {error}") from None
        return workspace

    def exists(self) -> bool:
        return (self.path / WORKSPACE_FILE).exists()

    def record(self) -> WorkspaceRecord | None:
        file = self.path / WORKSPACE_FILE
        plain = file.read_json()
        if isinstance(plain, dict) and "format" in plain:  # first, since a newer one may have other keys
            check_format(plain["format"], self.path)
        return read_record(file, WorkspaceRecord)

    def select_by(self) -> SelectionMetric:
        """Name the measure that this workspace's trials choose by. If its record is lost, their specs tell."""
        if record := self.record():
            return record.select_by
        trial_ids = self.trial_ids()
        for trial_id in trial_ids:
            with suppress(DamagedFile):
                if self.trial(trial_id).spec().select_by == "class_accuracy":
                    return "class_accuracy"
        return "accuracy" if trial_ids else "class_accuracy"

    @property
    def cache(self) -> StoragePath:
        return self.path / "cache"

    @property
    def origins(self) -> StoragePath:
        return self.path / "origins"

    @property
    def logs(self) -> StoragePath:
        return self.path / "logs"

    @property
    def report(self) -> StoragePath:
        return self.path / "report"

    @property
    def report_page(self) -> StoragePath:
        return self.report / "index.html"

    @property
    def results_csv(self) -> StoragePath:
        return self.report / "results.csv"

    @property
    def study_as_run(self) -> StoragePath:
        return self.path / STUDY_AS_RUN

    def collection(self, collection_id: str) -> CollectionFolder:
        return CollectionFolder(self.path / "collections" / collection_id)

    def test_set(self, test_id: str) -> StoragePath:
        """Name the list of a further test set's images."""
        return self.path / "test-sets" / f"{test_id}.parquet"

    def related(self, record_id: str) -> RelatedRecord | None:
        with suppress(DamagedFile):  # the next run looks again
            return read_record(self.path / "related" / f"{record_id}.json", RelatedRecord)
        return None

    def write_related(self, record_id: str, record: RelatedRecord) -> None:
        write_record(self.path / "related" / f"{record_id}.json", record)

    def search(self, search_id: str) -> SearchRecord:
        return read_record(self.path / "searches" / f"{search_id}.json", SearchRecord) or SearchRecord()

    def write_search(self, search_id: str, record: SearchRecord) -> None:
        write_record(self.path / "searches" / f"{search_id}.json", record)

    def trials(self) -> StoragePath:
        return self.path / "trials"

    @contextmanager
    def listed(self) -> Iterator[None]:
        """List a bucket's trials and backbones once. Only a run that holds the lock and has no worker may do that."""
        with self.trials().listed(), (self.path / "backbones").listed():
            yield

    def trial(self, trial_id: str) -> TrialFolder:
        return TrialFolder(self.trials() / trial_id)

    def trial_ids(self) -> list[str]:
        return [name for name in self.trials().names() if not name.startswith(".")]

    def results(self) -> dict[str, TrialResult]:
        """Read the result of each trial that has a sound one."""
        return {
            trial_id: found
            for trial_id, found in self.read_results().items()
            if isinstance(found, TrialResult)
        }

    def read_results(self) -> dict[str, TrialResult | DamagedFile | None]:
        """Read each trial's result, or the error that says why it cannot be read."""

        def read(trial_id: str) -> TrialResult | DamagedFile | None:
            try:
                return self.trial(trial_id).result()
            except DamagedFile as damage:
                return damage

        trial_ids = self.trial_ids()
        with ThreadPoolExecutor(1 if self.path.local else REMOTE_THREADS) as pool:
            return dict(zip(trial_ids, pool.map(read, trial_ids), strict=True))
