"""A trial that would end with the model of a finished one takes that model, and only scores its own test images."""

import time
from dataclasses import fields, replace

from search_spaces.reuse import Overlap
from search_spaces.trials import StopConditions
from storage.cache.images import CachedImages, Cropped
from storage.fs.checksums import check_files
from storage.workspace.records import Timings, TrainingSummary, TrialResult
from storage.workspace.scores import Scores, some_rows
from storage.workspace.trial_folder import OUTPUT_FILES
from trainables.backbones.classifier import move_to
from trainables.backbones.model_files import SavedModel, copy_trial_model
from trainables.data.trial_data import TrialData
from trainables.finetune.continuing import have_same_images, recorded_selection, replay, rows_among
from trainables.finetune.selection import Selection
from trainables.inference.forward import scores_to_keep
from trainables.outcome import SelectedModel, write_outcome
from trainables.posthoc.finished import FinishedTrial
from trainables.worker import Worker


def ending_with_model_of(
    data: TrialData, source: TrialData, overlap: Overlap, stop: StopConditions
) -> tuple[Selection, TrainingSummary] | None:
    """Give a trial's history and summary, if it would end with the other's model and that can be scored."""
    result = source.folder.result()
    if result is None:
        return None
    has_scores = (
        result.accuracy is not None and rows_among(data.images("test"), source.images("test")) is not None
    )
    if result.has_model and not (has_scores or source.folder.model.exists()):
        return None
    if not data.spec.method_info.trains_on_images:
        own = Selection(data)
        own.history.extend(source.folder.history())
        is_same = overlap.same_model and result.outcome == "complete"
        return (own, replace(_summary_in(result), reused_from=source.spec.id)) if is_same else None
    own = replay(data, recorded_selection(source), overlap, stop)
    outcome = own.outcome(stop)
    has_its_scores = own.selected_epoch is None or have_same_images(data, source, "val")
    if not (outcome and has_its_scores and own.selected_epoch == result.best_epoch):
        return None
    return own, replace(own.summary(outcome, stop), probe_accuracy=result.probe_accuracy)


def _summary_in(result: TrialResult) -> TrainingSummary:
    kept = {field.name: getattr(result, field.name) for field in fields(TrainingSummary)}
    return replace(TrainingSummary(**kept), top1_error=None)


def take_model(
    data: TrialData, source: TrialData, own: Selection, summary: TrainingSummary, worker: Worker
) -> None:
    """Write the outcome that `ending_with_model_of` foresaw. If the other's files are damaged, raise `DamagedFile`."""
    began = time.monotonic()
    result = source.folder.result()
    assert result
    check_files(source.folder.path, OUTPUT_FILES)
    selected = None
    if result.has_model:
        val = source.folder.scores()["val"][:]
        test = val[:0] if summary.outcome == "pruned" else _test_scores(data, source, worker)
        selected = SelectedModel(None, val, test)
        if source.folder.model.exists():
            copy_trial_model(source.folder, data.folder, data.spec, data.classes)
    if random_folds := source.folder.random_folds():
        data.folder.write_random_folds(random_folds)
    if own.history:
        data.folder.write_history(own.history)
    data.folder.write_epoch_scores(own.progress.epoch_scores)
    summary = replace(summary, timings=Timings(seconds=time.monotonic() - began))
    write_outcome(data, selected, summary, result.hardware, trained_by=result)


def _test_scores(data: TrialData, source: TrialData, worker: Worker) -> Scores:
    """A batch's other images change a score's last bits. So stored scores serve other images only without a model."""
    images, stored = data.images("test"), source.folder.scores()["test"]
    if have_same_images(data, source, "test") and len(stored) == len(images):
        return stored
    if not source.folder.model.exists():
        rows = rows_among(images, source.images("test"))
        assert rows is not None
        return some_rows(stored, rows)
    worker.set_threads()
    spec = data.spec
    if not spec.method_info.trains_on_images:
        finished = FinishedTrial(source.folder, worker)
        return finished.classifier.scores_to_keep(finished.features_of(images, data.images_root))
    network = move_to(SavedModel(source.folder.model).loaded.network, worker.device)
    crops = CachedImages(data.folder.cache, data.images_root, Cropped.of(spec.model), images)
    return scores_to_keep(network, spec, crops, len(data.classes), worker)
