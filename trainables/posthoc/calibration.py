"""A trial's model with a remedy and a temperature folded into its classifier."""

from dataclasses import fields, replace

import numpy as np
import torch

from storage.fs.paths import StoragePath
from storage.fs.records import write_record
from storage.fs.tables import write_arrays, write_parquet
from storage.runtime import Thresholds
from storage.workspace.scores import Scores, sample_of_rows
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.classifier import LinearClassifier
from trainables.inference.model import SEEN_FILE, TrainedModel, digests_seen_by
from trainables.inference.nearness import NEARNESS_FILE, Nearness
from trainables.metrics import fit_temperature


def write_calibrated_model(
    trial: TrialFolder, remedy: str, folder: StoragePath, scores: Scores, targets: np.ndarray
) -> float | None:
    """Write the model folder, calibrated on the scores of images that did not train it. Return its temperature."""
    model = TrainedModel(trial.model.url)
    classifier = model.saved.classifier()
    if remedy != "none":
        arrays = trial.remedy(remedy).classifier()
        classifier = LinearClassifier(torch.from_numpy(arrays["weight"]), torch.from_numpy(arrays["bias"]))
    temperature = None
    if classifier and len(scores):
        rows = sample_of_rows(scores)
        temperature = fit_temperature(scores[rows], targets[rows])
        classifier = LinearClassifier(classifier.weight / temperature, classifier.bias / temperature)
    about = {"trial": trial.id, "method": trial.spec().method, "remedy": remedy, "temperature": temperature}
    model.saved.export(folder, classifier, about | {"precision": model.precision})
    write_parquet(folder / SEEN_FILE, digests_seen_by(trial))
    return temperature


def write_thresholds(file: StoragePath, thresholds: Thresholds, temperature: float | None) -> None:
    """Write the thresholds of a trial's scores, for an export whose scores are divided by a temperature."""
    divisor = temperature or 1.0
    calibration = replace(thresholds.calibration, scale=thresholds.calibration.scale * divisor)
    scaled = replace(
        thresholds,
        calibration=calibration,
        unknown_below=thresholds.unknown_below / divisor,
        review_below=thresholds.review_below / divisor,
    )
    write_record(file, scaled)


def write_nearness(folder: StoragePath, trial: TrialFolder) -> None:
    """Copy what tells `predict` whether new images have relatives among the training images."""
    stored = trial.random_folds()
    write_arrays(folder / NEARNESS_FILE, {field.name: stored[field.name] for field in fields(Nearness)})
