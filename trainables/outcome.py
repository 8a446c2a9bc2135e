"""What a trial leaves behind when it ends."""

import math
import platform
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata

import numpy as np

from storage.workspace.records import Hardware, HistoryRow, Timings, TrainingSummary, TrialResult
from storage.workspace.scores import Scores
from trainables.backbones.libraries import open_backbone
from trainables.backbones.model_files import save_trial_model
from trainables.backbones.weights import StateDict
from trainables.data.trial_data import TrialData
from trainables.early_stopping import select_step
from trainables.metrics import class_accuracies, percent, predict_among

PACKAGES = ("longtail-sweep", "torch", "torchvision", "timm", "numpy", "pillow")


@dataclass(frozen=True)
class SelectedModel:
    """The trained weights that validation chose, and their scores. A frozen backbone's are not among them.

    There is no `state` if the trial's `model/` is in place already.
    """

    state: StateDict | None
    val_scores: np.ndarray
    test_scores: Scores


def library_versions(backbone_package: str = "timm") -> dict[str, str]:
    """Name the versions that can change a number."""
    versions = {"python": platform.python_version()}
    for name in (*PACKAGES, backbone_package):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _result_of(data: TrialData, summary: TrainingSummary, hardware: Hardware) -> TrialResult:
    return TrialResult(
        **vars(summary),
        classes=len(data.classes),
        train_images=len(data.targets["train"]),
        finished=time.time(),
        versions=library_versions(open_backbone(data.spec.model).package),
        hardware=hardware,
        decode=data.spec.model.decode,
        provenance=data.spec.provenance,
    )


def write_outcome(
    data: TrialData,
    selected: SelectedModel | None,
    summary: TrainingSummary,
    hardware: Hardware,
    trained_by: TrialResult | None = None,
) -> None:
    """Write the model, the scores and the predictions, and `result.json` last."""
    result = _result_of(data, summary, hardware)
    if trained_by:
        result = replace(result, versions=trained_by.versions, provenance=trained_by.provenance)
    if selected:
        predicted = predict_among(selected.test_scores)
        _write_model_and_scores(data, selected, predicted)
        result = _with_validation(result, data.validation_row(selected.val_scores))
        if len(predicted):
            result = _with_test_metrics(result, predicted, data.targets["test"])
    data.folder.finish(result)


def write_as_pruned(
    data: TrialData, search: str | None, seconds: float, hardware: Hardware, may_resume: bool
) -> None:
    """Record a trial that was stopped from outside, between two steps. It gets no model."""
    history = data.folder.history()
    best = history[select_step(history) or 0]
    summary = TrainingSummary(
        outcome="pruned",
        epochs=history[-1].epoch,
        val_accuracy=best.val_accuracy,
        search=search,
        timings=Timings(seconds=seconds),
    )
    data.folder.finish(
        _with_validation(_result_of(data, summary, hardware), best), keeps_checkpoint=may_resume
    )


def _write_model_and_scores(data: TrialData, selected: SelectedModel, predicted: np.ndarray) -> None:
    if selected.state is not None:
        save_trial_model(data.folder, data.spec, selected.state, data.classes)
    predictions = data.images("test")[["image", "label"]][: len(predicted)].assign(
        predicted=np.array(data.classes)[predicted]
    )
    data.folder.write_scores({"val": selected.val_scores, "test": selected.test_scores}, predictions)


def _with_validation(result: TrialResult, row: HistoryRow) -> TrialResult:
    return replace(
        result,
        selection_score=None if row.selection_score is None else row.merit,
        val_metrics={name: value for name, value in row.curves.items() if math.isfinite(value)} or None,
    )


def _with_test_metrics(result: TrialResult, predicted: np.ndarray, targets: np.ndarray) -> TrialResult:
    accuracy = percent(predicted == targets) or 0.0
    return replace(
        result,
        accuracy=accuracy,
        class_accuracy=float(np.nanmean(class_accuracies(predicted, targets, targets.max() + 1))),
        top1_error=100 - accuracy if result.top1_error is None else result.top1_error,
    )
