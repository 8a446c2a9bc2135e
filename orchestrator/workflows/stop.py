"""`longtail stop`: asking some trials of a running study to pause, while the others go on."""

from collections.abc import Sequence

from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from search_spaces.wording import did_you_mean
from storage.fs.lock import lock_holder
from storage.workspace.records import RunRecord
from storage.workspace.study_folder import StudyFolder

SHORTEST_ID_PREFIX = 4


def stop_trials(study: Study, names: Sequence[str]) -> dict[str, str]:
    """Stop trials by their ids, or all of a cell or an experiment. Return the names of those that had not finished."""
    folder = StudyFolder.of(study)
    workspace, run = folder.workspace, folder.last_run()
    if not (run and lock_holder(workspace.path)):
        raise BadInput(f"No run of {study.name} is going on in {workspace.path}.")
    known = _trial_names(run)
    wanted = [trial for name in names for trial in _trials_called(name, run, known)]
    unfinished = {trial: known[trial] for trial in wanted if workspace.trial(trial).result() is None}
    for trial in unfinished:
        workspace.trial(trial).stop_request.write("")
    return unfinished


def _trial_names(run: RunRecord) -> dict[str, str]:
    names = {
        trial: f"{search.name} {place}"
        for search in run.searches
        for trial, place in zip(search.trials, search.places, strict=False)
    }
    for cell in run.cells:
        for fold, trial in enumerate((cell.trial, *cell.folds)):
            if trial and not trial.startswith("search-"):
                names.setdefault(trial, f"{cell.name} seed={cell.seed}" + f" fold={fold}" * bool(fold))
    return names


def _trials_called(name: str, run: RunRecord, known: dict[str, str]) -> list[str]:
    of_cells = [
        trial
        for cell in run.cells
        if name in (cell.experiment, cell.name)
        for trial in (cell.trial, *cell.folds)
    ]
    of_cells += [
        trial
        for search in run.searches
        if name in (search.experiment, search.name)
        for trial in search.trials
    ]
    if named := [trial for trial in of_cells if trial and trial in known]:
        return named
    matches = [trial for trial in known if len(name) >= SHORTEST_ID_PREFIX and trial.startswith(name)]
    if len(matches) > 1:
        raise BadInput(f"{name} is the start of several trials' ids. Give more of it.")
    if not matches:
        hint = did_you_mean(name, [*known, *(cell.experiment for cell in run.cells)])
        raise BadInput(f"{name} is no trial or experiment of this run.{hint} `longtail status` lists them.")
    return matches
