"""What a fine-tune's checkpoint holds, so that a trial whose worker died goes on from there."""

import math
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from storage.workspace.checkpoints import BackgroundWriter, save_checkpoint, snapshot
from storage.workspace.records import HistoryRow
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.weights import StateDict
from trainables.early_stopping import last_step_is_selected
from trainables.finetune.step import Stepper
from trainables.recipes.attributes import restore_attributes

# Inception-v3's checkpoint is 250 MB, and an epoch on a GPU can take a second.
CHECKPOINT_SECONDS = 60.0
# From this size on, a checkpoint costs a short trial more than it could save, so even the first waits that long.
MANY_PARAMETERS = 5_000_000


@dataclass
class TrainingProgress:
    """With the weights and the optimizer, this is all that resuming needs.

    The learning rate, the patience and every random number follow from the history and the seed.
    """

    history: list[HistoryRow] = field(default_factory=list)
    best: StateDict | None = None  # the selected epoch's weights
    best_val: Tensor | None = None  # and their validation scores
    seconds: float = 0.0
    train_seconds: float = 0.0
    first_stage_epochs: int | None = None  # once a classifier stage has begun
    # What the user's recipe remembers, on each worker
    attributes: list[dict[str, Any]] = field(default_factory=list)


class ProgressSaver:
    """Writes the history after every epoch, and a checkpoint when enough time has passed since the last."""

    def __init__(self, folder: TrialFolder, writer: BackgroundWriter, parameters: int) -> None:
        self._folder = folder
        self._writer = writer
        is_large = parameters >= MANY_PARAMETERS
        self._saved_at = time.monotonic() if is_large else -math.inf
        self._is_current = True

    def after_epoch(self, progress: TrainingProgress, stepper: Stepper, is_last: bool) -> None:
        self._is_current = False
        if not is_last and time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
            self.save_checkpoint(progress, stepper)
        else:
            self._writer.submit(partial(self._folder.write_history, list(progress.history)))

    def save_checkpoint(self, progress: TrainingProgress, stepper: Stepper) -> None:
        """Write the checkpoint and then the history, unless no epoch has ended since the last checkpoint."""
        if self._is_current:
            return
        self._writer.wait()  # so that memory never holds two copies of the optimizer
        history = list(progress.history)
        is_best = stepper.keeps_weights_as_trained and last_step_is_selected(
            history, stepper.spec.training.select
        )
        checkpoint = {
            "progress": vars(progress) | {"history": [row.values() for row in history]},
            "model": progress.best if is_best else snapshot(stepper.trained_state()),
            "recipe": snapshot(dict(stepper.recipe.named_parameters())),
            "average": snapshot((stepper.average.averages, stepper.average.updates))
            if stepper.average
            else None,
            "optimizer": snapshot(stepper.optimizer.state_dict()),
            "scaler": stepper.scaler.state_dict(),
        }

        def write() -> None:
            save_checkpoint(self._folder.checkpoint, checkpoint)
            self._folder.write_history(history)

        self._writer.submit(write)
        self._saved_at = time.monotonic()
        self._is_current = True


def progress_of(checkpoint: dict[str, Any]) -> TrainingProgress:
    """Read how far training had come."""
    history = [HistoryRow(**row) for row in checkpoint["progress"]["history"]]
    return TrainingProgress(**checkpoint["progress"] | {"history": history})


def restore_stepper(stepper: Stepper, checkpoint: dict[str, Any]) -> None:
    """Load a checkpoint, of this release or an earlier one, into a stepper of the stage that wrote it."""
    if checkpoint.get("scaler"):
        stepper.scaler.load_state_dict(checkpoint["scaler"])
    if "model" not in checkpoint:  # the first release left it out after the last epoch
        return
    stepper.load_trained_state(checkpoint["model"])
    stepper.optimizer.load_state_dict(checkpoint["optimizer"])
    recipe = stepper.recipe
    recipe.load_state_dict(checkpoint.get("recipe", {}), strict=False)
    if checkpoint.get("loss"):
        recipe.giver_of("loss").module.load_state_dict(checkpoint["loss"])
    if by_worker := checkpoint["progress"].get("attributes"):
        own = by_worker[stepper.worker.rank % len(by_worker)]
        restore_attributes(own, recipe, stepper.network, stepper.worker.device)
    if stepper.average:
        averages, stepper.average.updates = checkpoint["average"]
        for average, saved in zip(stepper.average.averages, averages, strict=True):
            average.copy_(saved)
