"""The workspace: the folder or bucket that holds all that a study has produced."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from search_spaces.errors import BadInput
from storage.fs.paths import StoragePath
from storage.fs.records import read_record, write_record
from storage.workspace.collection_folder import CollectionFolder
from storage.workspace.records import ResolvedInputs, RunRecord, SearchRecord, TrialResult
from storage.workspace.trial_folder import TrialFolder

FORMAT = 1
OWN_FOLDERS = {"backbones", "cache", "collections", "report", "searches", "trials"}
REMOTE_THREADS = 16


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
        marker = (path / "workspace.json").read_json()
        if marker is not None:
            check_format(marker.get("format"), path)
            return cls(path)
        foreign = sorted(OWN_FOLDERS.intersection(path.names()))
        if foreign:
            raise BadInput(f"{path} is not a workspace, and already has {', '.join(foreign)}. Give another.")
        if create:
            try:
                (path / "workspace.json").write_json({"format": FORMAT})
            except FileNotFoundError as error:
                raise BadInput(f"The workspace {path} cannot be made: {error}") from None
        return cls(path)

    def exists(self) -> bool:
        return (self.path / "workspace.json").exists()

    @property
    def cache(self) -> StoragePath:
        return self.path / "cache"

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

    def latest_run(self) -> RunRecord | None:
        return read_record(self.path / "cells.json", RunRecord)

    def write_latest_run(self, record: RunRecord) -> None:
        write_record(self.path / "cells.json", record)

    def resolved_inputs(self) -> ResolvedInputs:
        return read_record(self.path / "inputs.json", ResolvedInputs) or ResolvedInputs()

    def write_resolved_inputs(self, inputs: ResolvedInputs) -> None:
        write_record(self.path / "inputs.json", inputs)

    def collection(self, collection_id: str) -> CollectionFolder:
        return CollectionFolder(self.path / "collections" / collection_id)

    def search(self, search_id: str) -> SearchRecord:
        return read_record(self.path / "searches" / f"{search_id}.json", SearchRecord) or SearchRecord()

    def write_search(self, search_id: str, record: SearchRecord) -> None:
        write_record(self.path / "searches" / f"{search_id}.json", record)

    def trials(self) -> StoragePath:
        return self.path / "trials"

    def trial(self, trial_id: str) -> TrialFolder:
        return TrialFolder(self.trials() / trial_id)

    def trial_ids(self) -> list[str]:
        return [name for name in self.trials().names() if not name.startswith(".")]

    def results(self) -> dict[str, TrialResult]:
        """Read the result of each trial that has one."""
        trial_ids = self.trial_ids()
        with ThreadPoolExecutor(1 if self.path.local else REMOTE_THREADS) as pool:
            results = pool.map(lambda trial_id: self.trial(trial_id).result(), trial_ids)
            return {trial_id: result for trial_id, result in zip(trial_ids, results, strict=True) if result}
