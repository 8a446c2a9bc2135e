"""When to stop and what to keep: one rule for the epochs of a fine-tune and the penalties of an SVM."""

import math
from collections.abc import Sequence

from storage.workspace.records import HistoryRow


def has_diverged(row: HistoryRow) -> bool:
    """Say whether a loss was not finite."""
    losses = [loss for loss in (row.train_loss, row.val_loss) if loss is not None]
    return not all(math.isfinite(loss) for loss in losses)


def should_stop(history: Sequence[HistoryRow], patience: int | None) -> bool:
    """Stop once validation loss has been above its lowest value for `patience` steps in a row."""
    losses = [row.val_loss for row in history if row.val_loss is not None]
    if patience is None or len(losses) <= patience:
        return False
    return min(losses[-patience:]) > min(losses)


def select_step(history: Sequence[HistoryRow], rule: str = "best") -> int | None:
    """Return the index of the best step on validation, ties to the lower loss; or, by the other rules, the last."""
    sound = [index for index, row in enumerate(history) if not has_diverged(row)]
    if rule != "best":
        return max(sound, default=None)

    def merit(index: int) -> tuple[float, float]:
        row = history[index]
        return row.merit, -(row.val_loss or 0.0)

    return max(sound, key=merit, default=None)


def last_step_is_selected(history: Sequence[HistoryRow], rule: str = "best") -> bool:
    """Say whether the newest step is the one to keep so far."""
    return select_step(history, rule) == len(history) - 1
