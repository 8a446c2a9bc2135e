"""Finding and deleting the trials that a study has run, and no longer has a use for."""

import logging
from dataclasses import dataclass

from orchestrator.planning.loading import load_study
from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from storage.tracking.artifact_links import tidy_artifacts
from storage.workspace.disk_use import bytes_freed_by
from storage.workspace.layout import Workspace
from storage.workspace.records import RunRecord, StudyRecord
from storage.workspace.study_folder import StudyFolder, study_folders

log = logging.getLogger("longtail.clean")


@dataclass(frozen=True)
class EarlierTrials:
    """`unused` can be deleted. No study has a record of the `unclaimed`, so nothing says that they are unwanted."""

    workspace: Workspace
    unused: list[str]
    unclaimed: list[str]
    kept: dict[StudyFolder, set[str]]

    def size(self, trial_ids: list[str]) -> int:
        """Give the bytes that deleting some trials would free."""
        return bytes_freed_by(path for name in trial_ids for path in self.workspace.trial(name).own_paths())

    def delete(self) -> None:
        for name in self.unused:
            self.workspace.trial(name).delete()
        tidy_artifacts(self.workspace)
        for study_folder, trials in self.kept.items():
            if trials != study_folder.trials():
                study_folder.set_trials(trials)


def find_earlier_trials(workspace: Workspace, study: Study | None) -> EarlierTrials:
    """Look among the trials of one study, or of all. A trial that two studies have run goes when both give it up."""
    claimed = {folder: folder.trials() for folder in study_folders(workspace)}
    own = StudyFolder.of(study) if study else None
    kept = {
        folder: trials & _trials_in_use(folder, study) if own in (None, folder) else trials
        for folder, trials in claimed.items()
    }
    ever_asked = set().union(*claimed.values())
    unwanted = ever_asked.difference(*kept.values())
    stored = workspace.trial_ids()
    return EarlierTrials(
        workspace,
        unused=[name for name in stored if name in unwanted],
        unclaimed=[name for name in stored if name not in ever_asked],
        kept=kept,
    )


def _trials_in_use(folder: StudyFolder, named: Study | None) -> set[str]:
    """Name the trials of its last run, of the study as it was named, and of its file without any overrides.

    A trial that one of those will start from is in use too, and so is one whose successor has not finished.
    """
    in_use = (folder.last_run() or RunRecord()).trial_ids
    if folder.trials() <= in_use:
        return in_use
    # Planning needs torch, which takes seconds to import.
    from orchestrator.planning.recorded import recorded_plan
    from orchestrator.planning.state import StudyState
    from orchestrator.planning.superseded import find_superseded

    record = folder.record() or StudyRecord()
    file = record.file.follow(folder.workspace.path).url if record.file else None
    file = named.location if named and not folder.is_copy(named) else file
    try:
        studies = [load_study(file, folder.workspace.path.url, {"name": record.name})] if file else []
        for study in studies + ([named] if named else []):
            state = StudyState(recorded_plan(study))
            in_use |= {trial.id for trial in state.all_trials()}
            in_use |= {
                source.trial
                for trial in state.remaining_trials()
                if (source := state.reuse.stored(trial).source)
            }
            in_use = in_use.union(*(run.trial_ids() for run in find_superseded(state)))
    except BadInput as problem:
        log.warning("Note: all trials of %s are kept, since it cannot be planned: %s", record.name, problem)
        return folder.trials()
    return in_use
