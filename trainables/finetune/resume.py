"""When a fine-tune writes a checkpoint, and what that holds, so that a trial resumes at the very same update."""

import time
from typing import Any, NamedTuple

import torch

from storage.workspace.checkpoints import BackgroundWriter, snapshot
from trainables.finetune.selection import Selection
from trainables.finetune.step import Stepper
from trainables.recipes.attributes import restore_attributes
from trainables.worker import Worker

# Inception-v3's checkpoint is 250 MB, and an epoch on a GPU can take a second.
CHECKPOINT_SECONDS = 60.0
# From this size on, a checkpoint costs a short trial more than it could save, so even the first waits that long.
MANY_PARAMETERS = 5_000_000
# Several workers must agree on a checkpoint, which makes each wait for its GPU. So they ask only this often.
SECONDS_BETWEEN_VOTES = 2.0


class Vote(NamedTuple):
    """What all of a trial's workers do next."""

    pause: bool
    checkpoint: bool


class CheckpointClock:
    """Decides when to write a checkpoint, alike on all workers: once a minute, and before a pause."""

    def __init__(self, worker: Worker, writer: BackgroundWriter, parameters: int) -> None:
        self._worker = worker
        self._writer = writer
        self._saves_first_epoch = parameters < MANY_PARAMETERS
        self._saved_at = self._voted_at = time.monotonic()
        self._unsaved_updates = 0
        self._updates_since_vote = 0
        self._updates_between_votes = 1

    def count_update(self) -> None:
        self._unsaved_updates += 1
        self._updates_since_vote += 1

    @property
    def is_vote_due(self) -> bool:
        return self._worker.world_size == 1 or self._updates_since_vote >= self._updates_between_votes

    def vote(self, wants_pause: bool, ends_epoch: bool = False) -> Vote:
        """Pause if any worker wants to. Otherwise go by the first worker's clock, and never wait for a slow store."""
        now = time.monotonic()
        is_due = not self._writer.is_busy and now - self._saved_at >= CHECKPOINT_SECONDS
        is_due |= ends_epoch and self._saves_first_epoch
        pace = self._updates_since_vote / max(now - self._voted_at, 1e-3)
        first_workers = [is_due, int(pace * SECONDS_BETWEEN_VOTES)] if self._worker.rank == 0 else [0, 0]
        votes = [int(vote) for vote in (wants_pause, *first_workers)]
        if self._worker.world_size > 1:
            votes = self._worker.all_reduce(torch.tensor(votes)).tolist()
        pause, checkpoint, self._updates_between_votes = votes
        self._voted_at, self._updates_since_vote = now, 0
        vote = Vote(bool(pause), bool((pause or checkpoint) and self._unsaved_updates))
        if vote.checkpoint:
            self._saved_at, self._unsaved_updates, self._saves_first_epoch = now, 0, False
        return vote


def checkpoint_of(selection: Selection, stepper: Stepper) -> dict[str, Any]:
    """Copy all that resuming needs, so that training can go on while it is written."""
    progress, average = selection.progress, stepper.average
    is_best = (
        not progress.updates
        and stepper.keeps_weights_as_trained
        and selection.selected_epoch == len(progress.history)
    )
    return {
        "progress": progress.saved(),
        "model": progress.best if is_best else snapshot(stepper.trained_state()),
        "recipe": snapshot(dict(stepper.recipe.named_parameters())),
        "average": snapshot((average.averages, average.updates)) if average else None,
        "optimizer": snapshot(stepper.optimizer.state_dict()),
        "scaler": stepper.scaler.state_dict(),
    }


def restore_stepper(stepper: Stepper, checkpoint: dict[str, Any]) -> None:
    """Load a checkpoint, of this release or an earlier one, into a stepper of the stage that wrote it."""
    if checkpoint.get("scaler"):
        stepper.scaler.load_state_dict(checkpoint["scaler"])
    if "model" not in checkpoint:  # no update follows in this stage
        return
    stepper.load_trained_state(checkpoint["model"])
    stepper.optimizer.load_state_dict(checkpoint["optimizer"])
    recipe = stepper.recipe
    recipe.load_state_dict(checkpoint.get("recipe", {}), strict=False)
    if checkpoint.get("loss"):
        recipe.giver_of("loss").module.load_state_dict(checkpoint["loss"])
    if by_worker := checkpoint["progress"].get("attributes"):
        own = by_worker[stepper.worker.rank % len(by_worker)]
        restore_attributes(own, recipe, stepper.network, stepper.optimizer, stepper.worker.device)
    if stepper.average:
        averages, stepper.average.updates = checkpoint["average"]
        for average, saved in zip(stepper.average.averages, averages, strict=True):
            average.copy_(saved)
