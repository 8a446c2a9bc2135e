"""During a run: what each attempt takes over, which trials it trains for as well, and how long those wait for it."""

import time
from collections.abc import Callable, Iterable

from orchestrator.execution.jobs import SECONDS_BETWEEN_LOOKS
from orchestrator.planning.cells import Trial
from orchestrator.planning.reuse import AlikeTrials, Reuse, ReuseFinder
from search_spaces.config.study import Study
from search_spaces.reuse import Overlap
from storage.workspace.layout import Workspace


def kept_threads(trial: Trial, reuse: Reuse, study: Study, cores: int) -> int | None:
    """Give the threads that a trial needs to match its record, or its earlier epochs if it has the `cores` for that."""
    as_run = study.as_run.other_threads.get(trial.id, study.as_run.threads)
    return as_run or (reuse.threads if reuse.epochs and (reuse.threads or 0) <= cores else None)


class SharedWork:
    """A trial that shares its first updates with a running one waits until that has left it a checkpoint."""

    def __init__(self, workspace: Workspace, finder: ReuseFinder) -> None:
        self._workspace = workspace
        self._finder = finder
        self._wanted = AlikeTrials(finder)
        # Each trial that waits, the one that it waits for, and the version of its checkpoint at that time
        self._waiting: dict[str, tuple[Trial, str, str | None]] = {}
        self._looked_at = time.monotonic()

    def want(self, trials: Iterable[Trial]) -> None:
        self._wanted.add(trials)

    def branches(
        self, trial: Trial, reuse: Reuse, is_free: Callable[[Trial], bool]
    ) -> list[tuple[Trial, Overlap]]:
        """List the trials that would gain if this one, which starts now, trained for them too. They then wait."""
        branches = [
            (other, overlap)
            for other, overlap in ([] if reuse.is_whole else self._wanted.overlaps(trial))
            if is_free(other)
            and other.id not in self._waiting
            and not self._finder.stored(other).is_whole
            and self._finder.stored(other).epochs <= reuse.epochs < overlap.epochs
        ]
        for other, _ in branches:
            self._waiting[other.id] = other, trial.id, self._workspace.trial(other.id).checkpoint_version()
        return branches

    def must_wait(self, trial: Trial) -> bool:
        if time.monotonic() > self._looked_at + SECONDS_BETWEEN_LOOKS[self._workspace.path.local]:
            for branch, _, version in list(self._waiting.values()):
                if self._workspace.trial(branch.id).checkpoint_version() != version:
                    self._release(branch)
            self._looked_at = time.monotonic()
        return trial.id in self._waiting

    def _release(self, branch: Trial) -> None:
        del self._waiting[branch.id]
        self._finder.note_change(branch)

    def note_ended(self, trial: Trial, is_wanted_again: bool) -> None:
        """Note the end of an attempt. Whatever it has left, the others go on from that."""
        for branch, leader, _ in list(self._waiting.values()):
            if leader == trial.id:
                self._release(branch)
        self._finder.note_change(trial)
        if not is_wanted_again:
            self._wanted.remove(trial)
