"""An SVM trial: walk the penalties upward on frozen features, and keep the best on validation."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from search_spaces.reuse import Sharing
from search_spaces.trials import StopConditions
from storage.workspace.records import HistoryRow, Timings, TrainingSummary
from trainables.data.trial_data import TrialData
from trainables.early_stopping import last_step_is_selected, select_step, should_stop
from trainables.inference.features import NOT_FINITE, FeatureExtractor
from trainables.linear.svm_solver import penalty_path
from trainables.outcome import SelectedModel, write_outcome
from trainables.worker import Worker

HISTORY_SECONDS = 1.0  # most steps take far less than a request to a bucket


def squared_hinge(scores: np.ndarray, targets: np.ndarray) -> float:
    """Return the mean over images of the squared hinge, summed over classes."""
    margins = -scores
    margins[np.arange(len(targets)), targets] *= -1
    return float(np.square(np.maximum(0, 1 - margins)).sum(dtype=np.float64) / len(targets))


def run(data: TrialData, worker: Worker, stop: StopConditions, sharing: Sharing) -> Iterator[HistoryRow]:
    """Run the sweep and write its outcome. It is too short for a deadline or a search to be worth heeding."""
    began = time.monotonic()
    folder = data.folder
    svm = data.spec.svm
    worker.set_threads()
    extractor = FeatureExtractor.of_backbone(data.spec.model, folder.cache)
    features = extractor.load_parts(data, worker)

    history: list[HistoryRow] = []
    best = None
    written = time.monotonic()
    classifiers = penalty_path(
        features["train"], torch.from_numpy(data.targets["train"]), svm.penalties, worker.device
    )
    for penalty, classifier in zip(svm.penalties, classifiers, strict=True):
        val_scores = classifier.scores(features["val"]).cpu().numpy()
        row = data.validation_row(val_scores, squared_hinge(*data.validation_view(val_scores)))
        history.append(replace(row, penalty=penalty))
        if last_step_is_selected(history):
            best = classifier
        is_last = should_stop(history, svm.patience) or len(history) == len(svm.penalties)
        if is_last or time.monotonic() - written > HISTORY_SECONDS:
            folder.write_history(history)
            written = time.monotonic()
        if is_last:
            break
        yield history[-1]
    selected_step = select_step(history)
    if best is None or selected_step is None:
        raise ValueError(NOT_FINITE)

    selected = SelectedModel(
        state=best.as_layers(),
        val_scores=best.scores(features["val"]).cpu().numpy(),
        test_scores=best.scores_to_keep(features["test"]),
    )
    summary = TrainingSummary(
        penalty=history[selected_step].penalty,
        penalty_at_end=len(svm.penalties) > 1 and selected_step in (0, len(svm.penalties) - 1),
        val_accuracy=history[selected_step].val_accuracy,
        timings=Timings(seconds=time.monotonic() - began),
    )
    write_outcome(data, selected, summary, worker.hardware(extractor.store.precision()))
