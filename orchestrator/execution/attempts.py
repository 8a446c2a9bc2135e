"""How often a trial may lose its worker before it fails."""

from collections import Counter

from orchestrator.execution.jobs import JobFailure
from storage.workspace.trial_folder import TrialFolder

# A trial fails after this many lost attempts in a row that reach no new checkpoint or epoch. One that is making
# progress may lose any number of workers, as happens on spot nodes.
MOST_ATTEMPTS_WITHOUT_PROGRESS = 4
# Each of these takes minutes. By the last, a node that is to blame has been left out.
MOST_STALLS_WITHOUT_PROGRESS = 3


class LostAttempts:
    """Counts each trial's lost attempts since it last made progress."""

    def __init__(self) -> None:
        self._progress: dict[str, tuple[int, str | None]] = {}
        self._losses: Counter[str] = Counter()
        self.stalls: Counter[str] = Counter()

    def allow_another(self, folder: TrialFolder, failure: JobFailure) -> bool:
        """Count one more loss, and say whether the scheduler should hand the trial out again."""
        progress = (len(folder.history()), folder.checkpoint_version())
        if self._progress.get(folder.id) != progress:
            self._progress[folder.id] = progress
            self._losses[folder.id] = self.stalls[folder.id] = 0
        self._losses[folder.id] += not failure.excluded_its_node
        self.stalls[folder.id] += failure.stalled
        return (
            self._losses[folder.id] < MOST_ATTEMPTS_WITHOUT_PROGRESS
            and self.stalls[folder.id] < MOST_STALLS_WITHOUT_PROGRESS
        )
