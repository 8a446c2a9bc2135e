"""`studies/<name>`: what a workspace records of one study. Studies share trials, searches and caches."""

import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from search_spaces.config.keys import without_sections
from search_spaces.config.study import KEPT_SPLIT_ENDING, Study
from search_spaces.hashing import fingerprint
from storage.fs.links import Link
from storage.fs.paths import DamagedFile, StoragePath
from storage.fs.records import read_record, write_record
from storage.workspace.layout import STUDY_AS_RUN, Workspace
from storage.workspace.migrations import move_root_study, plans_as_they_ran, root_study
from storage.workspace.records import (
    PlanRecord,
    PlanRecords,
    ResolvedInputs,
    RunningTrial,
    RunningTrials,
    RunRecord,
    Snapshot,
    StudyRecord,
)

RAY_JOB_FOLDER = "/runtime_resources/working_dir_files/"


@dataclass(frozen=True)
class StudyFolder:
    """Reads and writes a study's records. A study that has never run has a folder that does not exist yet."""

    workspace: Workspace
    path: StoragePath

    @classmethod
    def of(cls, study: Study) -> "StudyFolder":
        """Find a study's folder by its name. Its file and its contents tell apart studies of one name."""
        workspace = Workspace.open(study.workspace)
        stem = _folder_name(study.name)
        namesakes = [
            (folder, record)
            for folder in study_folders(workspace, stem)
            if (record := folder.record()) and record.name in ("", study.name)
        ]
        if namesakes:
            best, record = max(namesakes, key=lambda pair: pair[0]._signs_of_match(pair[1], study))
            if any(best._signs_of_match(record, study)):
                return best
        return _new_folder(workspace, study.name)

    @classmethod
    def for_writing(cls, study: Study) -> "StudyFolder":
        """Find a study's folder, having migrated the workspace. No other run may hold it."""
        workspace = Workspace.open(study.workspace)
        if record := root_study(workspace):
            name = record.name or study.name
            move_root_study(workspace, _new_folder(workspace, name).path, replace(record, name=name))
        return cls.of(study)

    def _signs_of_match(self, record: StudyRecord, study: Study) -> tuple[bool, ...]:
        """Give the signs that a record is this study's, the strongest first."""
        file = record.file.follow(self.workspace.path) if record.file else None
        return (
            study.location in (file.url if file else "", self.study_as_run.url),
            record.contents == _contents(study),
            not record.contents or self.is_copy(study),
            # It has moved, is on another machine, or is one that `ray job submit` has copied.
            bool(
                study.location and file and (not file.exists() or RAY_JOB_FOLDER in file.url + study.location)
            ),
        )

    def is_copy(self, study: Study) -> bool:
        """Say whether a study was loaded from one of the workspace's copies."""
        return study.location in (self.study_as_run.url, self.workspace.study_as_run.url)

    def record(self) -> StudyRecord | None:
        if self.path == self.workspace.path:
            return root_study(self.workspace)
        return read_record(self.path / "study.json", StudyRecord)

    def _update(self, **changes: object) -> None:
        earlier = self.record()
        record = replace(earlier or StudyRecord(), **changes)  # type: ignore[arg-type]
        if record != earlier:
            write_record(self.path / "study.json", record)

    def record_run(self, study: Study, collection_id: str, related_by: str) -> None:
        """Note that a study runs now, on this snapshot of its collection."""
        earlier = self.record() or StudyRecord()
        is_own_file = study.location and not self.is_copy(study)
        snapshot = Snapshot(collection_id, _collection_settings(study))
        self._update(
            name=study.name,
            file=Link.to(study.location, self.workspace.path) if is_own_file else earlier.file,
            contents=_contents(study),
            snapshots=(*(other for other in earlier.snapshots if other != snapshot), snapshot),
            related_by=related_by,
        )

    def snapshots(self, study: Study) -> list[str]:
        """List the ids of the collections that it has run on. The last is the latest under its present settings."""
        snapshots = (self.record() or StudyRecord()).snapshots
        settings = _collection_settings(study)
        return [each.collection for each in sorted(snapshots, key=lambda each: each.settings == settings)]

    def last_run(self) -> RunRecord | None:
        return read_record(self.path / "cells.json", RunRecord)

    def require_last_run(self) -> RunRecord | None:
        """Return the last run. Without one, refuse to say that nothing has run if its file has been lost."""
        run = self.last_run()
        is_lost = self.record() or (self.workspace.trial_ids() and not study_folders(self.workspace))
        if run is None and is_lost:
            raise DamagedFile.missing(self.path / "cells.json")
        return run

    def write_last_run(self, run: RunRecord) -> None:
        self.set_trials({*(self.record() or StudyRecord()).trials, *run.trial_ids})
        write_record(self.path / "cells.json", run)

    def trials(self) -> set[str]:
        """Name every trial that a run of this study has asked for, and `clean` has not released."""
        return {*(self.record() or StudyRecord()).trials, *(self.last_run() or RunRecord()).trial_ids}

    def set_trials(self, trial_ids: Iterable[str]) -> None:
        self._update(trials=tuple(sorted(trial_ids)))

    def trials_of_others(self) -> set[str]:
        return {trial for other in study_folders(self.workspace) if other != self for trial in other.trials()}

    def resolved_inputs(self) -> ResolvedInputs:
        return read_record(self.path / "inputs.json", ResolvedInputs) or ResolvedInputs()

    def write_resolved_inputs(self, inputs: ResolvedInputs) -> None:
        write_record(self.path / "inputs.json", inputs)

    def kept_split(self, key: str) -> StoragePath:
        return self.path / "splits" / f"{key}{KEPT_SPLIT_ENDING}"

    def has_kept_a_split(self) -> bool:
        return (self.path / "splits").exists()

    def plans(self, study: Study) -> tuple[PlanRecord, ...]:
        """List what its runs were planned from, the latest last."""
        with suppress(DamagedFile):
            if records := read_record(self.path / "plans.json", PlanRecords):
                return records.plans
            if run := self.last_run():
                return plans_as_they_ran(self.workspace, study, run.collection, self.resolved_inputs())
        return ()

    def write_plans(self, plans: Iterable[PlanRecord]) -> None:
        write_record(self.path / "plans.json", PlanRecords(tuple(plans)))

    def ran_last(self, study: Study) -> bool:
        """Say whether its last run was of the study as it stands."""
        return self.is_copy(study) or (self.record() or StudyRecord()).contents == _contents(study)

    def running_trials(self) -> tuple[RunningTrial, ...]:
        """List the trials that its last run had on a machine. They count only while a run holds the workspace."""
        with suppress(DamagedFile):
            return (read_record(self.path / "running.json", RunningTrials) or RunningTrials()).trials
        return ()

    def write_running_trials(self, trials: Iterable[RunningTrial]) -> None:
        write_record(self.path / "running.json", RunningTrials(tuple(trials)))

    @property
    def study_as_run(self) -> StoragePath:
        return self.path / STUDY_AS_RUN

    @property
    def results_csv(self) -> StoragePath:
        return self.path / "report/results.csv"

    @property
    def test_sets_csv(self) -> StoragePath:
        return self.path / "report/test_sets.csv"

    @property
    def searches_csv(self) -> StoragePath:
        return self.path / "report/searches.csv"

    def has_the_report(self) -> bool:
        """Say whether the workspace's `report/` is this study's, and not that of another which was reported since."""
        files = (self.results_csv, self.workspace.results_csv, self.workspace.report_page)
        return all(file.exists() for file in files) and files[0].read() == files[1].read()


def study_folders(workspace: Workspace, stem: str = "") -> list[StudyFolder]:
    """List the workspace's studies, or those whose folder's name starts with `stem`."""
    studies = workspace.path / "studies"
    paths = [studies / name for name in studies.names() if name.startswith(stem)]
    paths += [workspace.path] if (workspace.path / "cells.json").exists() else []
    return [StudyFolder(workspace, path) for path in paths]


def _folder_name(study_name: str) -> str:
    return re.sub(r"[^\w-]+", "_", study_name.lower())[:60]


def _new_folder(workspace: Workspace, study_name: str) -> StudyFolder:
    stem = _folder_name(study_name)
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    paths = (workspace.path / "studies" / name for name in names)
    return StudyFolder(workspace, next(path for path in paths if not (path / "study.json").exists()))


def _collection_settings(study: Study) -> str:
    return fingerprint([study.document.get(key) for key in ("collection", "split")])


def _contents(study: Study) -> str:
    return fingerprint(without_sections(study.document, ["workspace", "tracking_uri"]))
