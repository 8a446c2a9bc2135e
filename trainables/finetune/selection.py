"""One trial's view of training: its history, when it stops, and which epoch it keeps."""

import statistics
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from search_spaces.config.training import Training
from search_spaces.reuse import depends_on_length
from search_spaces.search import should_prune
from search_spaces.trials import StopConditions
from storage.workspace.records import HistoryRow, Timings, TrainingSummary, TrialOutcome
from trainables.backbones.weights import StateDict
from trainables.data.order import cut_into_runs
from trainables.data.trial_data import TrialData
from trainables.early_stopping import has_diverged, select_step, should_stop
from trainables.metrics import percent
from trainables.recipes.classifier_stage import settings_of_stage

# `training.select: last5` scores the test split after this many final epochs.
FINAL_EPOCHS = 5
# A trial keeps each epoch's validation scores, so that another metric can choose later, up to this many in all.
MOST_EPOCH_SCORES = 1 << 22


@dataclass
class TrainingProgress:
    """With the weights and the optimizer, this is all that resuming needs.

    The learning rate, the patience and every random number follow from the history and the seed.
    """

    history: list[HistoryRow] = field(default_factory=list)
    best: StateDict | None = None  # the selected epoch's weights
    best_val: Tensor | None = None  # and their validation scores
    # `val/EPOCH` has an epoch's validation scores, and `test/EPOCH` its test predictions under `last5`.
    epoch_scores: dict[str, Tensor] = field(default_factory=dict)
    seconds: float = 0.0
    train_seconds: float = 0.0
    reused_from: str | None = None  # the trial that computed its first epochs
    reused_epochs: int = 0
    first_stage_epochs: int | None = None  # once a classifier stage has begun
    # Of the epoch under way: the updates that are done, and each worker's sum of their losses
    updates: int = 0
    loss_sums: list[float] = field(default_factory=list)
    term_sums: list[dict[str, tuple[float, int]]] = field(default_factory=list)
    # Its rows and partners, if a user's recipe drew them: that may depend on a state that has changed since
    draw: tuple[Tensor, Tensor] | None = None
    # What the user's recipe remembers, on each worker
    attributes: list[dict[str, Any]] = field(default_factory=list)

    def saved(self) -> dict[str, Any]:
        """Give plain values and tensors, which training will not change."""
        history = [row.values() for row in self.history]
        return vars(self) | {"history": history, "epoch_scores": dict(self.epoch_scores)}

    @classmethod
    def of(cls, saved: dict[str, Any]) -> "TrainingProgress":
        history = [HistoryRow.of(row) for row in saved["history"]]
        return replace(cls(**saved), history=history, epoch_scores=dict(saved.get("epoch_scores", {})))


class Selection:
    """Applies a trial's rules to its `progress`. It runs no network."""

    def __init__(self, data: TrialData, progress: TrainingProgress | None = None) -> None:
        self.data = data
        self.progress = progress or TrainingProgress()

    @property
    def history(self) -> list[HistoryRow]:
        return self.progress.history

    @property
    def training(self) -> Training:
        """The settings of the present stage."""
        training = self.data.spec.training
        return training if self.progress.first_stage_epochs is None else settings_of_stage(training)

    @property
    def position(self) -> tuple[int | None, int, int]:
        """Its stage, its epochs, and its updates since."""
        return self.progress.first_stage_epochs, len(self.history), self.progress.updates

    @property
    def epochs_before_stage(self) -> int:
        return self.progress.first_stage_epochs or 0

    @property
    def last_epoch(self) -> int:
        """The present stage's, unless it stops early."""
        return self.epochs_before_stage + self.training.max_epochs

    def _is_out_of_patience(self) -> bool:
        history, training = self.history[self.epochs_before_stage :], self.training
        batches = len(cut_into_runs(range(len(self.data.targets["train"])), training.batch_size))
        return len(history) * batches >= training.min_updates and should_stop(history, training.patience)

    def stage_is_over(self) -> bool:
        return len(self.history) >= self.last_epoch or self._is_out_of_patience()

    def outcome(self, stop: StopConditions) -> TrialOutcome | None:
        """Say how the trial has ended, or nothing if it goes on."""
        if self.history and has_diverged(self.history[-1]):
            return "diverged"
        if self.stage_is_over():
            return None if self.training.classifier_stage else "complete"
        if stop.rung and len(self.history) >= stop.rung:
            return "pruned"
        merits = [row.merit for row in self.history]
        return (
            "pruned"
            if should_prune(merits, stop.completed_curves, self.data.spec.training.all_epochs)
            else None
        )

    def may_go_on(self) -> bool:
        """Say whether its optimizer may well be wanted: it has epochs left, or a longer trial would have."""
        if self.history and has_diverged(self.history[-1]):
            return False
        if not self.stage_is_over():
            return True
        return not (self._is_out_of_patience() or depends_on_length(self.training, len(self.history)))

    def wants_test_error(self, epoch: int) -> bool:
        is_final = epoch > self.last_epoch - FINAL_EPOCHS and not self.training.classifier_stage
        return self.training.select == "last5" and is_final

    def validated(self, row: HistoryRow, val_scores: np.ndarray) -> HistoryRow:
        """Give a row this trial's validation figures, in place of any that it has."""
        terms = {name: value for name, value in row.curves.items() if not name.startswith("val_")}
        row = HistoryRow(epoch=row.epoch, lr=row.lr, train_loss=row.train_loss, curves=terms)
        if not len(val_scores):
            return row
        scores, targets = self.data.validation_view(val_scores)
        loss = functional.cross_entropy(torch.from_numpy(scores).double(), torch.from_numpy(targets)).item()
        return HistoryRow.of(row.values() | self.data.validation_row(val_scores, loss).values())

    def add(
        self, row: HistoryRow, val_scores: np.ndarray | None, predicted: np.ndarray | None = None
    ) -> None:
        """Add an epoch, with the classes that it `predicted` for the test images if `last5` wants those."""
        epoch = len(self.history) + 1
        if val_scores is not None and 0 < epoch * val_scores.size <= MOST_EPOCH_SCORES:
            self.progress.epoch_scores[f"val/{epoch}"] = torch.tensor(val_scores)
        if predicted is not None:
            self.progress.epoch_scores[f"test/{epoch}"] = torch.tensor(predicted)
            row = replace(row, test_error=100 - (percent(predicted == self.data.targets["test"]) or 0.0))
        self.history.append(row)

    @property
    def selected_epoch(self) -> int | None:
        """The epoch whose weights it keeps so far, counted from 1."""
        step = select_step(self.history, self.training.select)
        if step is not None and step < self.epochs_before_stage:  # the stage has no sound epoch
            step = select_step(self.history, self.data.spec.training.select)
        return None if step is None else step + 1

    def summary(self, outcome: TrialOutcome, stop: StopConditions) -> TrainingSummary:
        progress, epoch = self.progress, self.selected_epoch
        test_errors = [row.test_error for row in self.history if row.test_error is not None]
        return TrainingSummary(
            outcome=outcome,
            epochs=len(self.history),
            best_epoch=epoch,
            val_accuracy=self.history[epoch - 1].val_accuracy if epoch else None,
            top1_error=statistics.median(test_errors) if outcome == "complete" and test_errors else None,
            search=stop.search if outcome == "pruned" else None,
            reused_from=progress.reused_from,
            reused_epochs=progress.reused_epochs or None,
            timings=Timings(seconds=progress.seconds, train_seconds=progress.train_seconds),
        )
