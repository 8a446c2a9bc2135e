"""The fine-tuning loop. It is the same for one worker and for many, and resumes where it was cut off."""

import logging
import math
import statistics
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from search_spaces.config.training import Training
from search_spaces.search import should_prune
from search_spaces.trials import StopConditions
from storage.cache.images import CachedImages, Cropped, Resized
from storage.progress import heartbeat
from storage.workspace.checkpoints import BackgroundWriter, load_checkpoint, save_checkpoint, snapshot
from storage.workspace.records import HistoryRow, Timings, TrainingSummary, TrialOutcome
from storage.workspace.trial_folder import TrialFolder
from trainables.data.micro_batches import (
    DecodedImages,
    MicroBatch,
    MicroBatchDataset,
    load_micro_batches,
    room_for_images,
)
from trainables.data.order import Draw, cut_into_runs, draw_epoch, worker_orders
from trainables.data.trial_data import TrialData
from trainables.early_stopping import has_diverged, last_step_is_selected, select_step, should_stop
from trainables.finetune.compiling import is_worth_compiling
from trainables.finetune.kept_classifier import keep_classifier
from trainables.finetune.networks import as_saved, build_network, recompute_statistics
from trainables.finetune.optimizer import learning_rate
from trainables.finetune.probes import probe_accuracy, start_from_probe
from trainables.finetune.resume import (
    CheckpointClock,
    TrainingProgress,
    checkpoint_of,
    progress_of,
    restore_stepper,
)
from trainables.finetune.step import Stepper, TermSums
from trainables.inference.forward import score_crops, scores_to_keep
from trainables.metrics import accuracy
from trainables.outcome import SelectedModel, write_outcome
from trainables.precision import PRECISION_NAMES, fast_kernels
from trainables.recipes.arguments import argument_for
from trainables.recipes.attributes import save_attributes
from trainables.recipes.classifier_stage import STAGES, settings_of_stage
from trainables.recipes.cosine import LDAM_SCALE
from trainables.recipes.losses import ClassSampling
from trainables.recipes.recipe import Recipe, build_recipe, seed_global_generators
from trainables.worker import Worker

log = logging.getLogger("longtail.training")

# `training.select: last5` scores the test split after this many final epochs.
FINAL_EPOCHS = 5
# Reading the loss makes the CPU wait for the GPU, so it is not done at every batch.
BATCHES_PER_FINITE_CHECK = 50


def run(folder: TrialFolder, worker: Worker, stop: StopConditions) -> Iterator[HistoryRow]:
    """Fine-tune all layers of the backbone, with a new classifier."""
    return TrainingLoop(TrialData(folder), worker).epochs(stop)


class _Paused(Exception):
    """The trial has written a checkpoint, and ends without a result."""


class TrainingLoop:
    """One worker's part in training a network. `training` and `stepper` are those of the present stage."""

    cosine_scale = LDAM_SCALE

    def __init__(self, data: TrialData, worker: Worker) -> None:
        self._clock = time.monotonic()
        self.data = data
        self.worker = worker
        self.spec = data.spec
        worker.set_threads()
        self.images = {part: self._open_images(part) for part in ("train", "val", "test")}
        decoded = DecodedImages(self.images["train"], room_for_images(worker))
        provide = partial(argument_for, spec=self.spec, classes=data.classes, cache=data.folder.cache)
        recipe = build_recipe(self.spec, data.class_counts, provide, self.cosine_scale)
        self.dataset = MicroBatchDataset(self.spec, decoded, data.targets["train"], recipe.views)
        self.network = self.build_network(recipe)
        checkpoint = load_checkpoint(data.folder.checkpoint)
        self.progress = progress_of(checkpoint) if checkpoint else TrainingProgress()
        if self.progress.first_stage_epochs is None:
            self._begin_stage(self.spec.training, recipe)
        else:
            self._begin_classifier_stage()
        if checkpoint:
            restore_stepper(self.stepper, checkpoint)
        if self.progress.history and worker.rank == 0:
            log.debug("Trial %s resumes after epoch %d", self.spec.id, len(self.progress.history))
            data.folder.write_history(self.progress.history)
        self._stop = StopConditions()
        self._writer = BackgroundWriter()
        self._checkpoints = CheckpointClock(
            worker, self._writer, sum(map(torch.numel, self.stepper.parameters))
        )

    def _open_images(self, part: str) -> CachedImages:
        form = Resized.of(self.spec.model) if part == "train" else Cropped.of(self.spec.model)
        images = CachedImages(self.data.folder.cache, self.data.images_root, form, self.data.images(part))
        images.cache_missing()
        return images

    def build_network(self, recipe: Recipe) -> nn.Module:
        network = build_network(self.spec, recipe, len(self.data.classes), self.data.folder.cache)
        if self.spec.training.init == "probe":
            start_from_probe(network, self.data, self.worker)
        elif self.spec.training.init == "keep":
            keep_classifier(network, self.spec.model, self.data.folder.cache)
        return network

    def _begin_stage(self, training: Training, recipe: Recipe) -> None:
        self.training = training
        compiled = is_worth_compiling(training, len(self.images["train"]), self.worker)
        self.stepper = Stepper(
            replace(self.spec, training=training), self.network, recipe, self.worker, compiled
        )
        self._draw = lru_cache(maxsize=1)(self._draw_epoch)

    def _begin_classifier_stage(self) -> None:
        """Resume from the selected weights."""
        stage = self.spec.training.classifier_stage
        assert stage
        training = settings_of_stage(self.spec.training)
        part = STAGES[stage.kind](self.data.class_counts, training)
        self.network.load_state_dict(self.progress.best or {})
        seed_global_generators(self.spec.seed)
        part.start(self.network.cpu().get_classifier())  # type: ignore[operator]
        self._begin_stage(training, Recipe([ClassSampling(training.sampling, self.spec.seed), part]))

    @property
    def _epochs_before_stage(self) -> int:
        return self.progress.first_stage_epochs or 0

    def epochs(self, stop: StopConditions) -> Iterator[HistoryRow]:
        """Train to the end and write the outcome; or, past the deadline or when asked to pause, leave a checkpoint.

        Each epoch's row is yielded, except the last one's: by then there is nothing left for a caller to stop.
        """
        self._stop = stop
        with self._writer, suppress(_Paused):
            outcome = yield from self._train()
            selected = self._score_selected_weights()
            self._writer.wait()
            if self.worker.rank == 0:
                self._write_outcome(outcome, selected)

    def _train(self) -> Generator[HistoryRow, None, TrialOutcome]:
        history = self.progress.history
        micro_batches = self.micro_batches(first_epoch=len(history) + 1)
        while (outcome := self._outcome()) is None:
            self._checkpoint_or_pause()
            if self._stage_is_over():
                self.progress.first_stage_epochs = len(history)
                self._begin_classifier_stage()
                micro_batches = self.micro_batches(first_epoch=len(history) + 1)
            self._run_epoch(len(history) + 1, micro_batches)
            goes_on = self._outcome() is None
            if goes_on and self._checkpoints.vote(wants_pause=False, ends_epoch=True).checkpoint:
                self._write_checkpoint()
            elif self.worker.rank == 0:
                self._writer.submit(partial(self.data.folder.write_history, list(history)))
            if goes_on:
                yield history[-1]
        return outcome

    def _write_outcome(self, outcome: TrialOutcome, selected: SelectedModel | None) -> None:
        hardware = self.worker.hardware(PRECISION_NAMES[self.stepper.objective.dtype], self.stepper.compiled)
        summary = self._summarise(outcome)
        if selected and outcome == "complete":
            summary = replace(
                summary, probe_accuracy=probe_accuracy(self.data, selected.test_scores, self.worker)
            )
        write_outcome(self.data, selected, summary, hardware)

    def _checkpoint_or_pause(self, loss_sum: Tensor | None = None) -> None:
        """Do what the workers agree on. Within an epoch, `loss_sum` is this worker's so far."""
        vote = self._checkpoints.vote(time.time() > self._stop.deadline or self.worker.is_asked_to_pause())
        if vote.checkpoint:
            self._write_checkpoint(loss_sum)
        if vote.pause:
            raise _Paused

    def _write_checkpoint(self, loss_sum: Tensor | None = None) -> None:
        """Gather what each worker knows. The first then writes the checkpoint and the history, in the background."""
        heartbeat()
        self._update_clock()
        progress, recipe, folder = replace(self.progress), self.stepper.recipe, self.data.folder
        if loss_sum is not None:
            progress.loss_sums = self.worker.gather(loss_sum.item())
            progress.term_sums = self.worker.gather(self.stepper.terms.saved())
            if recipe.draws_its_own:
                draw = self._draw(len(progress.history) + 1)
                progress.draw = (torch.tensor(draw.rows), torch.tensor(draw.partners))
        progress.attributes = (
            self.worker.gather(save_attributes(recipe, self.network, self.stepper.optimizer))
            if recipe.own
            else []
        )
        if self.worker.rank > 0:
            return
        self._writer.wait()  # so that memory never holds two copies of the optimizer
        checkpoint, history = checkpoint_of(progress, self.stepper), list(progress.history)

        def write() -> None:
            save_checkpoint(folder.checkpoint, checkpoint)
            if history:
                folder.write_history(history)

        self._writer.submit(write)

    def _draw_epoch(self, epoch: int) -> Draw:
        if self.progress.draw and epoch == len(self.progress.history) + 1:
            rows, partners = self.progress.draw
            return Draw(epoch, rows.numpy(), partners.numpy(), self.stepper.recipe.views)
        draw = draw_epoch(self.stepper.recipe, self.data.targets["train"], self.spec.seed, epoch)
        return self.worker.gather(draw)[0] if self.stepper.recipe.draws_its_own else draw

    def micro_batches(self, first_epoch: int) -> Iterator[MicroBatch]:
        """Yield this worker's micro-batches, from where one epoch has got to until the last of the stage."""
        worker = self.worker
        epochs = range(first_epoch, self._epochs_before_stage + self.training.max_epochs + 1)
        first_batches = {first_epoch: self.progress.updates}
        # A user's draw may depend on the epochs before it, so no loader may ask for it ahead of time.
        for run in [[epoch] for epoch in epochs] if self.stepper.recipe.draws_its_own else [list(epochs)]:
            orders = (
                order
                for epoch in run
                for order in worker_orders(
                    self._draw(epoch),
                    self.training,
                    worker.rank,
                    worker.world_size,
                    first_batches.get(epoch, 0),
                )
            )
            yield from load_micro_batches(self.dataset, orders, worker)

    def _stage_is_over(self) -> bool:
        history = self.progress.history[self._epochs_before_stage :]
        updates = len(history) * len(
            cut_into_runs(range(len(self.images["train"])), self.training.batch_size)
        )
        is_patience_over = updates >= self.training.min_updates and should_stop(
            history, self.training.patience
        )
        return is_patience_over or len(history) >= self.training.max_epochs

    def _outcome(self) -> TrialOutcome | None:
        """Say how the trial has ended, or nothing if it goes on."""
        history = self.progress.history
        if history and has_diverged(history[-1]):
            return "diverged"
        if self._stage_is_over():
            return None if self.training.classifier_stage else "complete"
        if should_prune(
            [row.merit for row in history], self._stop.completed_curves, self.spec.training.all_epochs
        ):
            return "pruned"
        return None

    def _run_epoch(self, epoch: int, micro_batches: Iterator[MicroBatch]) -> None:
        """Train and validate, add a row to the history, and keep the weights if they are the best so far."""
        train_loss = self.train_epoch(epoch, micro_batches)
        terms = (
            TermSums(self.worker.gather(self.stepper.terms.saved())).means()
            if self.stepper.recipe.own
            else {}
        )
        lr = self._learning_rate(epoch, 0, batches=1) * self.stepper.own_share_of_rate
        row = HistoryRow(epoch=epoch, lr=lr, train_loss=train_loss, curves=terms)
        if has_diverged(row):
            self.progress.history.append(replace(row, val_loss=math.nan, val_accuracy=math.nan))
            return
        with self.stepper.keeping_modes(), self.stepper.weights_to_keep():
            self._validate(row, epoch)

    def _validate(self, row: HistoryRow, epoch: int) -> None:
        if self.training.batch_norm == "recomputed":
            recompute_statistics(self.network, self.dataset, self._draw(epoch), self.worker)
        self.stepper.broadcast_batch_norm_statistics()
        val_scores = self._score("val")
        if len(val_scores):
            row = self._with_validation(row, val_scores)
        last_epoch = self._epochs_before_stage + self.training.max_epochs
        is_final = epoch > last_epoch - FINAL_EPOCHS and not self.training.classifier_stage
        if self.training.select == "last5" and is_final and not has_diverged(row):
            row = replace(row, test_error=100 - accuracy(self._score("test"), self.data.targets["test"]))
        log.debug("Trial %s: %s", self.spec.id, row.values())
        self.progress.history.append(row)
        if last_step_is_selected(self.progress.history, self.training.select):
            self.progress.best = snapshot(self.stepper.trained_state())
            self.progress.best_val = torch.from_numpy(val_scores)

    def _with_validation(self, row: HistoryRow, val_scores: np.ndarray) -> HistoryRow:
        scores, targets = self.data.validation_view(val_scores)
        loss = functional.cross_entropy(torch.from_numpy(scores).double(), torch.from_numpy(targets)).item()
        return HistoryRow.of(row.values() | self.data.validation_row(val_scores, loss).values())

    def train_epoch(self, epoch: int, micro_batches: Iterator[MicroBatch]) -> float:
        """Make the updates that an epoch still lacks, and return its mean loss."""
        progress, worker = self.progress, self.worker
        self.stepper.terms = TermSums(progress.term_sums[worker.rank :: worker.world_size])
        own_share = sum(progress.loss_sums[worker.rank :: worker.world_size])
        loss_sum = torch.full((), own_share, device=worker.device, dtype=torch.float64)
        images = len(self._draw(epoch).rows)
        batches = len(cut_into_runs(range(images), self.training.batch_size))
        while progress.updates < batches:
            heartbeat(starts_update=True)
            began = time.monotonic()
            with fast_kernels(worker.device, self.stepper.objective.dtype is not None):
                loss_sum += self.stepper.update(
                    micro_batches, self._learning_rate(epoch, progress.updates, batches)
                )
            progress.updates += 1
            progress.train_seconds += time.monotonic() - began
            self._checkpoints.count_update()
            is_check_due = progress.updates % BATCHES_PER_FINITE_CHECK == 0
            if is_check_due and not worker.all_reduce(loss_sum.clone()).isfinite():
                break
            if progress.updates < batches and self._checkpoints.is_vote_due:
                self._checkpoint_or_pause(loss_sum)
        heartbeat()
        progress.updates, progress.loss_sums, progress.term_sums, progress.draw = 0, [], [], None
        return worker.all_reduce(loss_sum).item() / images

    def _learning_rate(self, epoch: int, batch: int, batches: int) -> float:
        return learning_rate(
            self.training, (epoch - self._epochs_before_stage - 1) * batches + batch, batches
        )

    def _score(self, part: str) -> np.ndarray:
        return score_crops(self.network, self.spec, self.images[part], len(self.data.classes), self.worker)

    def _score_selected_weights(self) -> SelectedModel | None:
        """Score the test split, which only the selected weights see."""
        progress = self.progress
        if progress.best is None or progress.best_val is None:
            return None
        self.stepper.load_trained_state(progress.best)
        state = as_saved(self.network, progress.best, self.spec, len(self.data.classes))
        test = scores_to_keep(
            self.network, self.spec, self.images["test"], len(self.data.classes), self.worker
        )
        return SelectedModel(state, progress.best_val.numpy(), test)

    def _update_clock(self) -> None:
        now = time.monotonic()
        self.progress.seconds += now - self._clock
        self._clock = now

    def _summarise(self, outcome: TrialOutcome) -> TrainingSummary:
        self._update_clock()
        history = self.progress.history
        summary = TrainingSummary(
            outcome=outcome,
            epochs=len(history),
            search=self._stop.search if outcome == "pruned" else None,
            timings=Timings(seconds=self.progress.seconds, train_seconds=self.progress.train_seconds),
        )
        selected = select_step(history, self.training.select)
        if selected is not None and selected < self._epochs_before_stage:  # the stage diverged at once
            selected = select_step(history, self.spec.training.select)
        if selected is not None:
            summary = replace(summary, best_epoch=selected + 1, val_accuracy=history[selected].val_accuracy)
        test_errors = [row.test_error for row in history if row.test_error is not None]
        if outcome == "complete" and test_errors:
            summary = replace(summary, top1_error=statistics.median(test_errors))
        return summary
