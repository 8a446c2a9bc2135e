"""Which trials have finished or failed, and the status that this gives a cell."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from orchestrator.planning.damage import Damage, DamageFinder
from storage.fs.paths import DamagedFile
from storage.workspace.layout import Workspace
from storage.workspace.records import CellStatus, TrialResult

CHECKING_THREADS = 4
WORST_STATUS_FIRST = ("short", "failed", "running", "todo", "done")


class Status(NamedTuple):
    """A cell's status, with the reason if it is `failed`, `short` or stopped."""

    name: CellStatus
    reason: str | None = None

    @property
    def rank(self) -> int:
        """Lower is further from done."""
        return WORST_STATUS_FIRST.index(self.name)


class TrialStates:
    """The result, the failure or the damage of each trial in a workspace, by id."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        found = workspace.read_results()
        self.stored = list(found)
        self._scores: dict[str, list[tuple[float, float]]] = {}
        self.results = {name: result for name, result in found.items() if isinstance(result, TrialResult)}
        causes = {name: workspace.trial(name).failure() for name in found if not found[name]}
        self.failures = {name: cause for name, cause in causes.items() if cause}
        # Those that `longtail stop` has ended. Their searches go on without them, until a run resumes them.
        self.stopped = {
            name for name in found if not found[name] and workspace.trial(name).stop_request.exists()
        }
        # Apart from failures, since a search must not settle on another winner for lack of a damaged candidate.
        self.damage = {
            name: Damage("outputs", error.finding)
            for name, error in found.items()
            if isinstance(error, DamagedFile)
        }

    def check_files(self, trial_ids: Iterable[str], with_models: bool) -> None:
        """Add to `damage` what the files of these trials show, for those that have finished."""
        finished = [name for name in trial_ids if name in self.results]
        finder = DamageFinder(with_models)
        with ThreadPoolExecutor(CHECKING_THREADS) as pool:
            findings = pool.map(
                lambda name: finder.find(self._workspace.trial(name), self.results[name]), finished
            )
            self.damage |= {name: damage for name, damage in zip(finished, findings, strict=True) if damage}

    def result(self, trial_id: str) -> TrialResult | None:
        """Return a trial's result, unless it was pruned: that serves only its own search."""
        result = self.results.get(trial_id)
        return result if result and result.outcome != "pruned" else None

    def scores_by_epoch(self, trial_id: str) -> list[tuple[float, float]]:
        """Give what each epoch is selected by: its merit, and then minus its validation loss."""
        if trial_id not in self._scores:
            history = self._workspace.trial(trial_id).history()
            self._scores[trial_id] = [(row.merit, -(row.val_loss or 0.0)) for row in history]
        return self._scores[trial_id]

    def set_outcome(
        self, trial_id: str, result: TrialResult | None, failure: str | None, is_stopped: bool
    ) -> None:
        (self.stopped.add if is_stopped else self.stopped.discard)(trial_id)
        self.results.pop(trial_id, None)
        self.failures.pop(trial_id, None)
        if result:
            self.results[trial_id] = result
            self._scores.pop(trial_id, None)
        if failure:
            self.failures[trial_id] = failure

    def has_no_result_to_come(self, trial_id: str) -> bool:
        """Say whether a trial has failed or been stopped."""
        return trial_id in self.failures or trial_id in self.stopped

    def lacks_remedy(self, trial_id: str, remedy: str) -> bool:
        """Say whether a trial has a model to which this remedy has not been fitted."""
        result = self.result(trial_id)
        return bool(result and result.has_model and not self._workspace.trial(trial_id).has_remedy(remedy))

    def status(self, trial_id: str, remedy: str) -> Status:
        """Give the status of a cell or a fold that asks for this trial and this remedy."""
        if trial_id in self.damage:
            return Status("failed", str(self.damage[trial_id]))
        if trial_id in self.stopped:
            return Status("todo", "It was stopped, and the next run resumes it.")
        if not self.result(trial_id):
            cause = self.failures.get(trial_id)
        elif self.lacks_remedy(trial_id, remedy):
            cause = self._workspace.trial(trial_id).failure()
        else:
            return Status("done")
        return Status("failed", cause) if cause else Status("todo")
