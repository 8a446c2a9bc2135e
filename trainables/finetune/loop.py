"""The fine-tuning loop. It is the same for one worker and for many, and resumes where it was cut off."""

import logging
import math
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor, nn

from search_spaces.config.training import Training
from search_spaces.reuse import Sharing
from search_spaces.trials import StopConditions
from storage.machine import reusing_large_blocks
from storage.progress import heartbeat
from storage.workspace.checkpoints import BackgroundWriter, save_checkpoint
from storage.workspace.records import HistoryRow, TrialOutcome
from storage.workspace.scores import Scores
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.model_files import save_trial_model
from trainables.data.micro_batches import (
    DecodedImages,
    MicroBatch,
    MicroBatchDataset,
    load_micro_batches,
    room_for_images,
)
from trainables.data.order import Draw, cut_into_runs, draw_epoch, worker_orders
from trainables.data.trial_data import TrialData
from trainables.early_stopping import has_diverged
from trainables.finetune.branches import Branches
from trainables.finetune.compiling import is_worth_compiling
from trainables.finetune.continuing import Checkpoint, furthest_checkpoint
from trainables.finetune.kept_classifier import keep_classifier
from trainables.finetune.kept_state import is_saved_as_trained, keep_state
from trainables.finetune.networks import as_saved, build_network, recompute_statistics
from trainables.finetune.optimizer import learning_rate
from trainables.finetune.probes import probe_accuracy, start_from_probe
from trainables.finetune.resume import (
    CheckpointClock,
    checkpoint_of,
    restore_stepper,
)
from trainables.finetune.selection import Selection, TrainingProgress
from trainables.finetune.step import Stepper, TermSums
from trainables.finetune.validation import Validator, open_images
from trainables.inference.forward import scores_to_keep
from trainables.outcome import SelectedModel, write_outcome
from trainables.precision import PRECISION_NAMES, fast_kernels
from trainables.recipes.arguments import argument_for
from trainables.recipes.attributes import save_attributes
from trainables.recipes.classifier_stage import STAGES
from trainables.recipes.cosine import LDAM_SCALE
from trainables.recipes.losses import ClassSampling
from trainables.recipes.recipe import Recipe, build_recipe, seed_global_generators
from trainables.worker import Worker

log = logging.getLogger("longtail.training")

# Reading the loss makes the CPU wait for the GPU, so it is not done at every batch.
BATCHES_PER_FINITE_CHECK = 50


def run(data: TrialData, worker: Worker, stop: StopConditions, sharing: Sharing) -> Iterator[HistoryRow]:
    """Fine-tune all layers of the backbone, with a new classifier."""
    return TrainingLoop(data, worker, stop, sharing).epochs()


class _Paused(Exception):
    """The trial has written a checkpoint, and ends without a result."""


class TrainingLoop:
    """One worker's part in training a network. `training` and `stepper` are those of the present stage."""

    cosine_scale = LDAM_SCALE

    def __init__(
        self,
        data: TrialData,
        worker: Worker,
        stop: StopConditions | None = None,
        sharing: Sharing | None = None,
    ) -> None:
        self._clock = time.monotonic()
        self.data = data
        self.worker = worker
        self.spec = data.spec
        self._stop = stop or StopConditions()
        sharing = sharing or Sharing()
        worker.set_threads()
        self.images = open_images(data, "train")
        decoded = DecodedImages(self.images, room_for_images(worker))
        provide = partial(argument_for, spec=self.spec, classes=data.classes, cache=data.folder.cache)
        recipe = build_recipe(self.spec, data.class_counts, provide, self.cosine_scale)
        self.dataset = MicroBatchDataset(self.spec, decoded, data.targets["train"], recipe.views)

        self._epochs_told = len(data.folder.history())
        checkpoint = furthest_checkpoint(data, sharing.source, self._stop)
        self.selection = Selection(data, TrainingProgress.of(checkpoint["progress"]) if checkpoint else None)
        self.progress = self.selection.progress
        self.network = self.build_network(recipe)
        self._validator = Validator(self.network, worker)
        if self.progress.first_stage_epochs is None:
            self._begin_stage(recipe)
        else:
            self._begin_classifier_stage()
        self._has_optimizer = not checkpoint or "optimizer" in checkpoint
        if checkpoint:
            restore_stepper(self.stepper, checkpoint)
        self._branches = Branches(self.selection, sharing.branches, (checkpoint or {}).get("branches", {}))
        worker.gather(None)  # all have read the folder before the first writes to it
        if self.progress.history and worker.rank == 0:
            log.debug("Trial %s resumes after epoch %d", self.spec.id, len(self.progress.history))
            data.folder.write_history(self.progress.history)
        self._writer = BackgroundWriter()
        self._checkpoints = CheckpointClock(
            worker, self._writer, sum(map(torch.numel, self.stepper.parameters))
        )
        self._knows_its_threads: set[TrialFolder] = set()

    @property
    def training(self) -> Training:
        return self.selection.training

    def build_network(self, recipe: Recipe) -> nn.Module:
        network = build_network(self.spec, recipe, len(self.data.classes), self.data.folder.cache)
        if self.spec.training.init == "probe" and (recipe.own or not self.progress.history):
            start_from_probe(network, self.data, self.worker)
        elif self.spec.training.init == "keep":
            keep_classifier(network, self.spec.model, self.data.folder.cache)
        return network

    def _begin_stage(self, recipe: Recipe) -> None:
        self.stepper = Stepper(replace(self.spec, training=self.training), self.network, recipe, self.worker)
        self._draw = lru_cache(maxsize=1)(self._draw_epoch)
        self._has_optimizer = True

    def _begin_classifier_stage(self) -> None:
        """Resume from the selected weights."""
        stage = self.spec.training.classifier_stage
        assert stage
        part = STAGES[stage.kind](self.data.class_counts, self.training)
        self.network.load_state_dict(self.network.state_dict() | (self.progress.best or {}))
        seed_global_generators(self.spec.seed)
        part.start(self.network.cpu().get_classifier())  # type: ignore[operator]
        self._begin_stage(Recipe([ClassSampling(self.training.sampling, self.spec.seed), part]))

    def epochs(self) -> Iterator[HistoryRow]:
        """Train to the end and write the outcome; or, past the deadline or when asked to pause, leave a checkpoint.

        Each epoch's row is yielded, except the last one's: by then there is nothing left for a caller to stop.
        """
        has_ended = self.selection.outcome(self._stop) is not None
        yield from self.progress.history[self._epochs_told : -1 if has_ended else None]  # those taken over
        with self._writer, suppress(_Paused):
            outcome = yield from self._train()
            state = self._state_to_keep()
            selected = self._score_selected_weights(with_test=outcome != "pruned")
            self._writer.wait()
            if self.worker.rank == 0:
                self._write_outcome(outcome, selected, state)

    def _train(self) -> Generator[HistoryRow, None, TrialOutcome]:
        selection, history = self.selection, self.progress.history
        micro_batches = self.micro_batches(first_epoch=len(history) + 1)
        while (outcome := selection.outcome(self._stop)) is None:
            self._checkpoint_or_pause()
            if selection.stage_is_over():
                if state := self._state_to_keep():
                    self._writer.submit(partial(save_checkpoint, self.data.folder.state, state))
                self.progress.first_stage_epochs = len(history)
                self._begin_classifier_stage()
                micro_batches = self.micro_batches(first_epoch=len(history) + 1)
            self._run_epoch(len(history) + 1, micro_batches)
            goes_on = selection.outcome(self._stop) is None
            for branch in self._branches.parting(all_part=not goes_on or selection.stage_is_over()):
                self._hand_over(branch)
            if goes_on and self._checkpoints.vote(wants_pause=False, ends_epoch=True).checkpoint:
                self._write_checkpoint()
            elif self.worker.rank == 0:
                self._writer.submit(partial(self.data.folder.write_history, list(history)))
            if goes_on:
                yield history[-1]
        return outcome

    def _write_outcome(
        self, outcome: TrialOutcome, selected: SelectedModel | None, state: Checkpoint | None
    ) -> None:
        folder = self.data.folder
        if selected and selected.state:
            save_trial_model(folder, self.spec, selected.state, self.data.classes)
            if state:
                keep_state(folder, state, selected.state)
            elif not self.spec.training.classifier_stage:
                folder.state.remove()  # it had been pruned
        folder.write_epoch_scores(self.progress.epoch_scores)
        self._update_clock()
        summary = self.selection.summary(outcome, self._stop)
        if selected and outcome == "complete":
            summary = replace(
                summary, probe_accuracy=probe_accuracy(self.data, selected.test_scores, self.worker)
            )
        hardware = self.worker.hardware(PRECISION_NAMES[self.stepper.objective.dtype], self.stepper.compiled)
        write_outcome(self.data, selected and replace(selected, state=None), summary, hardware)

    # Checkpoints. Every worker takes part in making one, and only the first gets it.

    def _checkpoint_or_pause(self, loss_sum: Tensor | None = None) -> None:
        """Do what the workers agree on. Within an epoch, `loss_sum` is this worker's so far."""
        vote = self._checkpoints.vote(time.time() > self._stop.deadline or self.worker.is_asked_to_pause())
        if vote.checkpoint:
            self._write_checkpoint(loss_sum)
        if vote.pause:
            raise _Paused

    def _write_checkpoint(self, loss_sum: Tensor | None = None) -> None:
        if checkpoint := self._checkpoint(self.selection, loss_sum):
            self._write_in_background(self.data.folder, checkpoint | {"branches": self._branches.saved()})

    def _hand_over(self, branch: Selection) -> None:
        """Leave a trial that branches off here the checkpoint that it would have had itself."""
        self._branches.remove(branch)
        branch.progress.reused_from, branch.progress.reused_epochs = self.spec.id, len(branch.history)
        checkpoint = self._checkpoint(branch, with_optimizer=branch.may_go_on())
        folder = branch.data.folder
        if checkpoint and not (folder.checkpoint.exists() and len(folder.history()) >= len(branch.history)):
            self._write_in_background(folder, checkpoint | {"branches": self._branches.saved()})

    def _state_to_keep(self) -> Checkpoint | None:
        """Give what a longer trial, or another classifier stage, would need and `model/` does not hold."""
        with_optimizer = self.selection.may_go_on()
        is_in_model = self.progress.first_stage_epochs is not None or is_saved_as_trained(self.spec)
        if self.progress.best is None or not self._has_optimizer or (is_in_model and not with_optimizer):
            return None
        return self._checkpoint(self.selection, with_optimizer=with_optimizer)

    def _checkpoint(
        self, selection: Selection, loss_sum: Tensor | None = None, with_optimizer: bool = True
    ) -> Checkpoint | None:
        heartbeat()
        self._update_clock()
        progress, recipe = replace(selection.progress, attributes=[]), self.stepper.recipe
        if loss_sum is not None:
            progress.loss_sums = self.worker.gather(loss_sum.item())
            progress.term_sums = self.worker.gather(self.stepper.terms.saved())
            if recipe.draws_its_own:
                draw = self._draw(len(progress.history) + 1)
                progress.draw = (torch.tensor(draw.rows), torch.tensor(draw.partners))
        if recipe.own and with_optimizer:
            progress.attributes = self.worker.gather(
                save_attributes(recipe, self.network, self.stepper.optimizer)
            )
        if self.worker.rank > 0:
            return None
        if not with_optimizer:
            return {"progress": progress.saved()}
        self._writer.wait()  # so that memory never holds two copies of the optimizer
        return checkpoint_of(Selection(selection.data, progress), self.stepper)

    def _write_in_background(self, folder: TrialFolder, checkpoint: Checkpoint) -> None:
        notes_threads = self.worker.device.type == "cpu" and folder not in self._knows_its_threads
        self._knows_its_threads.add(folder)

        def write() -> None:
            if notes_threads:
                folder.write_threads(self.worker.threads)
            save_checkpoint(folder.checkpoint, checkpoint)
            if rows := checkpoint["progress"]["history"]:
                folder.write_history(list(map(HistoryRow.of, rows)))

        self._writer.submit(write)

    # Epochs

    def _draw_epoch(self, epoch: int) -> Draw:
        if self.progress.draw and epoch == len(self.progress.history) + 1:
            rows, partners = self.progress.draw
            return Draw(epoch, rows.numpy(), partners.numpy(), self.stepper.recipe.views)
        draw = draw_epoch(self.stepper.recipe, self.data.targets["train"], self.spec.seed, epoch)
        return self.worker.gather(draw)[0] if self.stepper.recipe.draws_its_own else draw

    def micro_batches(self, first_epoch: int) -> Iterator[MicroBatch]:
        """Yield this worker's micro-batches, from where one epoch has got to until the last of the stage."""
        worker = self.worker
        epochs = range(first_epoch, self.selection.last_epoch + 1)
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

    def _run_epoch(self, epoch: int, micro_batches: Iterator[MicroBatch]) -> None:
        """Train and validate, add a row to the history, and keep the weights if they are the best so far."""
        with reusing_large_blocks():
            train_loss = self.train_epoch(epoch, micro_batches)
        terms = (
            TermSums(self.worker.gather(self.stepper.terms.saved())).means()
            if self.stepper.recipe.own
            else {}
        )
        lr = self._learning_rate(epoch, 0, batches=1) * self.stepper.own_share_of_rate
        row = HistoryRow(epoch=epoch, lr=lr, train_loss=train_loss, curves=terms)
        selections = [self.selection, *self._branches]
        if has_diverged(row):
            for selection in selections:
                selection.add(replace(row, val_loss=math.nan, val_accuracy=math.nan), None)
            return
        with self.stepper.keeping_modes(), self.stepper.weights_to_keep():
            if self.training.batch_norm == "recomputed":
                recompute_statistics(self.network, self.dataset, self._draw(epoch), self.worker)
            self.stepper.broadcast_batch_norm_statistics()
            self._validator.add_epoch(selections, row, self.stepper.trained_state())
        log.debug("Trial %s: %s", self.spec.id, self.progress.history[-1].values())

    def train_epoch(self, epoch: int, micro_batches: Iterator[MicroBatch]) -> float:
        """Make the updates that an epoch still lacks, and return its mean loss."""
        progress, worker = self.progress, self.worker
        epoch_of_stage = epoch - self.selection.epochs_before_stage
        if not self.stepper.compiled and is_worth_compiling(
            self.training, len(self.images), epoch_of_stage, worker
        ):
            self.stepper.compile()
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
            self.training, (epoch - self.selection.epochs_before_stage - 1) * batches + batch, batches
        )

    def _score_selected_weights(self, with_test: bool) -> SelectedModel | None:
        """Score the test split, which only the selected weights see, and a pruned candidate's never."""
        progress, classes = self.progress, len(self.data.classes)
        if progress.best is None:
            return None
        self.stepper.load_trained_state(progress.best)
        val = (
            self._validator.score(self.data, "val")
            if progress.best_val is None
            else progress.best_val.numpy()
        )
        test: Scores = val[:0]
        if with_test:
            test = scores_to_keep(
                self.network, self.spec, open_images(self.data, "test"), classes, self.worker
            )
        return SelectedModel(as_saved(self.network, progress.best, self.spec, classes), val, test)

    def _update_clock(self) -> None:
        now = time.monotonic()
        self.progress.seconds += now - self._clock
        self._clock = now
