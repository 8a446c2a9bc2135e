"""What happens when a worker dies: its trial starts again from its checkpoint, for as long as it makes progress."""

from collections import Counter

from storage.workspace.trial_folder import TrialFolder

# A trial fails after this many lost attempts in a row that finish no epoch. One that is making progress may lose
# any number of workers, as happens on spot nodes.
MOST_ATTEMPTS_WITHOUT_PROGRESS = 4


class LostAttempts:
    """Counts each trial's lost attempts, by the epochs that it had finished then."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, int]] = Counter()

    def allow_another(self, folder: TrialFolder) -> bool:
        """Count one more loss, and say whether the scheduler should hand the trial out again."""
        attempt = (folder.id, len(folder.history()))
        self._counts[attempt] += 1
        return self._counts[attempt] < MOST_ATTEMPTS_WITHOUT_PROGRESS
