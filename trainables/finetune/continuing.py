"""Taking over another trial's epochs: how many of them a trial would have run itself, and the state to go on from."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from search_spaces.reuse import Overlap
from search_spaces.trials import StopConditions, selection_identity
from storage.fs.checksums import check_files
from storage.fs.paths import DamagedFile
from storage.workspace.checkpoints import load_checkpoint
from storage.workspace.trial_folder import OUTPUT_FILES
from trainables.data.trial_data import TrialData
from trainables.early_stopping import has_diverged
from trainables.finetune.kept_state import is_saved_as_trained, load_kept_state, saved_weights
from trainables.finetune.selection import Selection, TrainingProgress

Checkpoint = dict[str, Any]


def recorded_selection(data: TrialData, first_stage_only: bool = False) -> Selection:
    """Read a trial's epochs so far from its folder, without any weights."""
    scores = {name: torch.tensor(array) for name, array in data.folder.epoch_scores().items()}
    selection = Selection(data, TrainingProgress(epoch_scores=scores))
    rows, result = data.folder.history(), data.folder.result()
    if rows and result and result.outcome == "diverged":  # the file has no value where there was no number
        train_loss = math.nan if rows[-1].train_loss is None else rows[-1].train_loss
        val_loss = math.nan if rows[-1].val_loss is None else rows[-1].val_loss
        rows[-1] = replace(rows[-1], train_loss=train_loss, val_loss=val_loss)
    for row in rows:
        if selection.training.classifier_stage and selection.stage_is_over():
            if first_stage_only:
                break
            selection.progress.first_stage_epochs = len(selection.history)
        selection.history.append(row)
    return selection


def rows_among(images: pd.DataFrame, others: pd.DataFrame) -> np.ndarray | None:
    """Find images among others by their contents, unless any is missing there."""
    rows = pd.Index(others["digest"]).get_indexer(images["digest"])
    return None if (rows < 0).any() else rows


def have_same_images(data: TrialData, other: TrialData, part: str) -> bool:
    """Say whether two trials have the same images in a part, in the same order and classes."""
    digests = [each.images(part)["digest"].tolist() for each in (data, other)]
    return digests[0] == digests[1] and np.array_equal(data.targets[part], other.targets[part])


def replay(data: TrialData, source: Selection, overlap: Overlap, stop: StopConditions) -> Selection:
    """Go through the epochs that a trial shares with another, for as long as it can tell what it would have seen.

    It goes on past a rung, since those epochs cost nothing, and later rungs will want them.
    """
    stop = replace(stop, rung=None)
    own, other = Selection(data), source.data
    same_val, same_test = (have_same_images(data, other, part) for part in ("val", "test"))
    same_rule = overlap.same_model or (
        same_val
        and (data.spec.head, selection_identity(data.spec))
        == (other.spec.head, selection_identity(other.spec))
    )
    test_rows = rows_among(data.images("test"), other.images("test"))
    scores = {name: tensor.numpy() for name, tensor in source.progress.epoch_scores.items()}
    shared = min(overlap.epochs, source.progress.first_stage_epochs or overlap.epochs)
    for epoch, row in enumerate(source.history[: None if overlap.same_model else shared], start=1):
        if own.outcome(stop) or (own.stage_is_over() and not overlap.same_model):
            break
        val_scores = scores.get(f"val/{epoch}") if same_val else None
        if val_scores is not None and (not same_rule or data.spec.measuring != other.spec.measuring):
            row = replace(own.validated(row, val_scores), test_error=row.test_error)
        elif not same_rule:
            break
        predicted = None
        if not own.wants_test_error(epoch) or has_diverged(row):
            row = replace(row, test_error=None)
        elif f"test/{epoch}" in scores and test_rows is not None:
            predicted = scores[f"test/{epoch}"][test_rows]
        elif row.test_error is None or not same_test:
            break
        own.add(row, val_scores, predicted)
        if overlap.same_model and epoch == source.progress.first_stage_epochs:
            own.progress.first_stage_epochs = epoch
    own.progress.reused_from, own.progress.reused_epochs = other.spec.id, len(own.history)
    return own


def adopt(
    data: TrialData, source: Selection, overlap: Overlap, stop: StopConditions, has_optimizer: bool
) -> Selection | None:
    """Give a trial's progress as far as another's serves it, if the weights that it would keep are at hand.

    Those are the other's selected ones. With the optimizer, its last ones are there too.
    """
    own = replay(data, source, overlap, stop)
    epochs, theirs = len(own.history), source.progress
    is_where_it_stopped = has_optimizer and epochs == len(source.history)
    if not (own.outcome(stop) or own.stage_is_over()):
        shares_next_updates = not theirs.updates or overlap.same_model or epochs < overlap.epochs
        is_in_same_stage = own.progress.first_stage_epochs == theirs.first_stage_epochs
        if not (is_where_it_stopped and shares_next_updates and is_in_same_stage):
            return None
        kept = ("updates", "loss_sums", "term_sums", "draw")
        vars(own.progress).update({name: getattr(theirs, name) for name in kept})
    if own.selected_epoch == source.selected_epoch:
        own.progress.best = theirs.best
        return own
    has_last_weights = is_where_it_stopped and not (theirs.updates or data.spec.training.ema)
    return own if has_last_weights and own.selected_epoch == epochs else None


def reusable_epochs(data: TrialData, source: TrialData, overlap: Overlap, stop: StopConditions) -> int:
    """Tell, without loading any weights, how many epochs `take_over` will find."""
    folder = source.folder
    stored: list[tuple[Selection, bool]] = []
    if folder.checkpoint.exists():
        stored.append((recorded_selection(source), True))
    if folder.state.exists() or (folder.result() and is_saved_as_trained(source.spec)):
        selection = recorded_selection(source, first_stage_only=not _was_pruned(source))
        if source.spec.training.classifier_stage or folder.model.exists():
            stored.append((selection, folder.state.exists() and selection.may_go_on()))
    adopted = [adopt(data, selection, overlap, stop, has_optimizer) for selection, has_optimizer in stored]
    return max((len(own.history) for own in adopted if own), default=0)


def _was_pruned(data: TrialData) -> bool:
    return bool((result := data.folder.result()) and result.outcome == "pruned")


def _stored_checkpoints(source: TrialData) -> Iterator[Checkpoint]:
    folder = source.folder
    if checkpoint := load_checkpoint(folder.checkpoint):
        yield checkpoint
    if checkpoint := load_kept_state(folder):
        yield checkpoint
    elif folder.result() and is_saved_as_trained(source.spec) and (best := saved_weights(folder)):
        yield {"progress": replace(recorded_selection(source).progress, best=best).saved()}


def take_over(
    data: TrialData, source: TrialData, overlap: Overlap, stop: StopConditions
) -> Checkpoint | None:
    """Turn what another trial has stored into a checkpoint of this one's, if it serves."""
    for checkpoint in _stored_checkpoints(source):
        theirs = Selection(source, TrainingProgress.of(checkpoint["progress"]))
        own = adopt(data, theirs, overlap, stop, "optimizer" in checkpoint)
        if own is None:
            continue
        if own.selected_epoch != theirs.selected_epoch:
            own.progress.best = checkpoint["model"]
        if own.position != theirs.position:
            return {"progress": own.progress.saved()}
        own.progress.attributes = theirs.progress.attributes
        return checkpoint | {"progress": own.progress.saved()}
    return None


def furthest_checkpoint(data: TrialData, overlap: Overlap | None, stop: StopConditions) -> Checkpoint | None:
    """Give the trial's own checkpoint, or what it can take over from another if that is further on."""
    folder = data.folder
    checkpoints = [load_checkpoint(folder.checkpoint) or load_kept_state(folder)]
    with suppress(DamagedFile):  # it then trains those epochs itself
        if overlap:
            source = folder.sibling(overlap.trial)
            check_files(source.path, OUTPUT_FILES)
            checkpoints.append(take_over(data, TrialData(source), overlap, stop))
    return max(filter(None, checkpoints), key=lambda each: len(each["progress"]["history"]), default=None)
