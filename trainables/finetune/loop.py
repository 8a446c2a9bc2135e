"""The fine-tuning loop. It is the same for one worker and for many, and resumes where it was cut off."""

import itertools
import math
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from search_spaces.search import should_prune
from search_spaces.trials import StopConditions
from storage.cache.images import CachedImages, Cropped, Resized
from storage.fs.paths import StoragePath
from storage.workspace.checkpoints import BackgroundWriter, load_checkpoint, save_checkpoint, snapshot
from storage.workspace.layout import History, TrialFolder
from trainables.backbones.timm_backbone import build_model
from trainables.backbones.weights import State
from trainables.data.micro_batches import MicroBatch, TrainingPieces, epoch_orders, load_pieces
from trainables.data.order import cut
from trainables.finetune.losses import build_loss
from trainables.finetune.schedule import learning_rate
from trainables.finetune.step import Stepper
from trainables.inference.scoring import score
from trainables.metrics import class_names, percent, predict_among, restrict, targets_of
from trainables.outcome import Selected, write_outcome
from trainables.stopping import diverged, select, should_stop
from trainables.worker import Worker

LAST = 5
FINITE_CHECK_EVERY = 50


@dataclass
class Progress:
    """With the weights and the optimizer, all that resuming needs: the rate, the patience and every
    random number follow from the history and the seed."""

    history: History = field(default_factory=list)
    best: State | None = None
    best_val: torch.Tensor | None = None
    seconds: float = 0.0
    train_seconds: float = 0.0


class FineTune:
    """One worker's part in a fine-tune."""

    def __init__(self, folder: TrialFolder, worker: Worker) -> None:
        self.clock = time.monotonic()
        self.folder, self.worker = folder, worker
        self.spec = spec = folder.spec()
        worker.prepare(reduced_precision=spec.training.precision == "auto")
        self.images = images = folder.images()
        self.classes = class_names(images)
        self.validated = np.isin(self.classes, spec.head) if spec.head else None
        self.targets = {part: targets_of(images, part) for part in ("train", "val", "test")}
        shrunk, cropped = Resized(spec.model.source_size or 0), Cropped.of(spec.model)
        self.inputs = {
            part: CachedImages(
                folder.cache,
                StoragePath(spec.images_root),
                shrunk if part == "train" else cropped,
                images[images["split"] == part],
            )
            for part in self.targets
        }
        self.model = build_model(spec.model, len(self.classes), spec.seed, folder.cache, spec.training.init)
        loss = build_loss(spec.training, np.bincount(self.targets["train"]), spec.loss_source)
        self.stepper = Stepper(spec, self.model, loss, worker)
        self.per_epoch = len(cut(range(len(self.targets["train"])), spec.training.batch_size))
        self.progress = self._resume()

    def run(self, limits: StopConditions) -> None:
        """Train to the end and write the outcome; or, past the deadline, leave a checkpoint."""
        history = self.progress.history
        pieces = self.pieces(len(history) + 1)
        with BackgroundWriter() as background:
            while not (outcome := self._outcome(limits)):
                if self.worker.agree(time.time() > limits.deadline):
                    return
                history.append(self._epoch(len(history) + 1, pieces))
                self._save(background, last=self._outcome(limits) in ("complete", "diverged"))
            del pieces
            selected = self._score_selected()
        if self.worker.rank == 0:
            write_outcome(
                self.folder, self.spec, self.images, selected, self._result(outcome, limits), self.worker
            )

    def pieces(self, first_epoch: int) -> Iterator[MicroBatch]:
        """Yield this worker's pieces, from one epoch to the last."""
        spec, targets, worker = self.spec, self.targets["train"], self.worker
        epochs = range(first_epoch, spec.training.max_epochs + 1)
        orders = (epoch_orders(spec, targets, epoch, worker.rank, worker.world_size) for epoch in epochs)
        source = TrainingPieces(spec, self.inputs["train"], targets)
        return load_pieces(source, itertools.chain.from_iterable(orders), worker)

    def _outcome(self, limits: StopConditions) -> str | None:
        history, training = self.progress.history, self.spec.training
        if history and diverged(history[-1]):
            return "diverged"
        if len(history) >= training.max_epochs or should_stop(history, training.patience):
            return "complete"
        accuracies = [epoch["val_accuracy"] for epoch in history] if limits.completed_curves else []
        return "pruned" if should_prune(accuracies, limits.completed_curves, training.max_epochs) else None

    def _epoch(self, epoch: int, pieces: Iterator[MicroBatch]) -> dict[str, float]:
        training, progress, began = self.spec.training, self.progress, time.monotonic()
        rate = learning_rate(training, (epoch - 1) * self.per_epoch, self.per_epoch)
        row = {"epoch": epoch, "lr": rate, "train_loss": self.train(epoch, pieces)}
        progress.train_seconds += time.monotonic() - began
        if diverged(row):
            return row | {"val_loss": math.nan, "val_accuracy": math.nan}
        self.stepper.share_statistics()
        val = self._score("val")
        if len(val):
            scores, targets = restrict(val, self.targets["val"], self.validated)
            loss = torch.nn.functional.cross_entropy(
                torch.from_numpy(scores).double(), torch.from_numpy(targets)
            )
            accuracy = percent(predict_among(scores) == targets) or 0.0
            row |= {"val_loss": loss.item(), "val_accuracy": accuracy if loss.isfinite() else math.nan}
        if training.select == "last5" and epoch > training.max_epochs - LAST and not diverged(row):
            row["test_error"] = 100 - (
                percent(predict_among(self._score("test")) == self.targets["test"]) or 0.0
            )
        if select([*progress.history, row], training.select) == epoch - 1:
            progress.best, progress.best_val = snapshot(dict(self.model.state_dict())), torch.from_numpy(val)
        return row

    def train(self, epoch: int, pieces: Iterator[MicroBatch]) -> float:
        """Make one epoch's updates, and return its mean loss."""
        self.stepper.objective.train()
        total = torch.zeros((), device=self.worker.device, dtype=torch.float64)
        for batch in range(1, self.per_epoch + 1):
            rate = learning_rate(self.spec.training, (epoch - 1) * self.per_epoch + batch - 1, self.per_epoch)
            total += self.stepper.update(pieces, rate)
            # Reading the loss makes the CPU wait for the GPU, so it is not done at every batch.
            if batch % FINITE_CHECK_EVERY == 0 and not self.worker.total(total.clone()).isfinite():
                break
        return self.worker.total(total).item() / len(self.targets["train"])

    def _score(self, part: str) -> np.ndarray:
        return score(self.model, self.spec.model, self.inputs[part], len(self.classes), self.worker)

    def _score_selected(self) -> Selected | None:
        """Only the selected weights see the test split."""
        best, val = self.progress.best, self.progress.best_val
        if best is None or val is None:
            return None
        self.model.load_state_dict(best)
        return Selected(best, val.numpy(), self._score("test"))

    def _tick(self) -> None:
        now = time.monotonic()
        self.progress.seconds, self.clock = self.progress.seconds + now - self.clock, now

    def _save(self, background: BackgroundWriter, last: bool) -> None:
        """Write the checkpoint and then the history, so that the history never runs ahead of it."""
        if self.worker.rank != 0:
            return
        self._tick()
        progress, state = self.progress, {}
        history = list(progress.history)
        if not last:
            background.wait()
            is_best = select(history, self.spec.training.select) == len(history) - 1
            state["model"] = progress.best if is_best else snapshot(dict(self.model.state_dict()))
            state["loss"] = snapshot(dict(self.stepper.objective.loss.state_dict()))
            state["optimizer"] = snapshot(self.stepper.optimizer.state_dict())
        state["progress"] = vars(progress) | {"history": history}

        def write() -> None:
            save_checkpoint(self.folder.checkpoint, state)
            self.folder.write_history(history)

        background.submit(write)

    def _resume(self) -> Progress:
        state = load_checkpoint(self.folder.checkpoint)
        if state is None:
            return Progress()
        progress = Progress(**state["progress"])
        if "model" in state:
            self.model.load_state_dict(state["model"])
            self.stepper.objective.loss.load_state_dict(state["loss"])
            self.stepper.optimizer.load_state_dict(state["optimizer"])
        if self.worker.rank == 0:
            self.folder.write_history(progress.history)
        return progress

    def _result(self, outcome: str, limits: StopConditions) -> dict[str, Any]:
        self._tick()
        history, progress = self.progress.history, self.progress
        chosen = select(history, self.spec.training.select)
        result: dict[str, Any] = {"outcome": outcome, "epochs": len(history)}
        if chosen is not None:
            result |= {"best_epoch": chosen + 1, "val_accuracy": history[chosen].get("val_accuracy")}
        if outcome == "pruned":
            result["search"] = limits.search
        if outcome == "complete" and self.spec.training.select == "last5":
            result["top1_error"] = statistics.median(epoch["test_error"] for epoch in history[-LAST:])
        return result | {"timings": {"seconds": progress.seconds, "train_seconds": progress.train_seconds}}
