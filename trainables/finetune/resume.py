"""What a fine-tune's checkpoint holds, so that a trial whose worker died goes on from its last epoch."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from storage.workspace.checkpoints import BackgroundWriter, load_checkpoint, save_checkpoint, snapshot
from storage.workspace.records import HistoryRow
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.weights import StateDict
from trainables.early_stopping import last_step_is_selected
from trainables.finetune.step import Stepper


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


def save_training(
    folder: TrialFolder,
    stepper: Stepper,
    progress: TrainingProgress,
    writer: BackgroundWriter,
    can_go_on: bool,
) -> None:
    """Write the checkpoint and then the history, so that the history never runs ahead of it."""
    history = list(progress.history)
    checkpoint: dict[str, Any] = {"progress": vars(progress) | {"history": [row.values() for row in history]}}
    if can_go_on:
        writer.wait()  # so that memory never holds two copies of the optimizer
        is_best = last_step_is_selected(history, stepper.spec.training.select)
        checkpoint["model"] = progress.best if is_best else snapshot(stepper.trained_state())
        checkpoint["loss"] = snapshot(dict(stepper.objective.loss.state_dict()))
        checkpoint["optimizer"] = snapshot(stepper.optimizer.state_dict())

    def write() -> None:
        save_checkpoint(folder.checkpoint, checkpoint)
        folder.write_history(history)

    writer.submit(write)


def restore_training(folder: TrialFolder, stepper: Stepper) -> TrainingProgress:
    """Load the checkpoint into the stepper. Without a sound one, training starts from the beginning."""
    checkpoint = load_checkpoint(folder.checkpoint)
    if checkpoint is None:
        return TrainingProgress()
    if "model" in checkpoint:
        stepper.load_trained_state(checkpoint["model"])
        stepper.objective.loss.load_state_dict(checkpoint["loss"])
        stepper.optimizer.load_state_dict(checkpoint["optimizer"])
    history = [HistoryRow(**row) for row in checkpoint["progress"]["history"]]
    return TrainingProgress(**checkpoint["progress"] | {"history": history})
