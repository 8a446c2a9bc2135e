"""When to stop and what to keep: one rule for the epochs of a fine-tune and the penalties of an SVM."""

import math
from collections.abc import Mapping, Sequence

Steps = Sequence[Mapping[str, float]]


def diverged(step: Mapping[str, float]) -> bool:
    """Say whether a loss was not finite."""
    return not all(math.isfinite(step.get(key, 0)) for key in ("train_loss", "val_loss"))


def should_stop(history: Steps, patience: int | None) -> bool:
    """Stop once validation loss has been above its lowest value for `patience` steps in a row."""
    if patience is None or len(history) <= patience:
        return False
    losses = [step["val_loss"] for step in history]
    return min(losses[-patience:]) > min(losses)


def select(history: Steps, rule: str = "best") -> int | None:
    """Return the index of the best validation accuracy, ties to the lower loss; or the last, for `last5`."""
    sound = [index for index, step in enumerate(history) if not diverged(step)]
    if rule == "last5":
        return max(sound, default=None)
    return max(
        sound, key=lambda index: (history[index]["val_accuracy"], -history[index]["val_loss"]), default=None
    )
