"""A trial's model with a remedy and a temperature folded into its classifier."""

import numpy as np
import torch

from storage.fs.paths import StoragePath
from storage.fs.tables import write_parquet
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.classifier import LinearClassifier
from trainables.backbones.model_files import SavedModel
from trainables.inference.model_folder import SEEN_FILE, digests_seen_by
from trainables.temperature import fit_temperature


def write_calibrated_model(
    trial: TrialFolder, remedy: str, folder: StoragePath, scores: np.ndarray, targets: np.ndarray
) -> float | None:
    """Write the model folder, calibrated on the scores of images that did not train it. Return its temperature."""
    model = SavedModel(trial.model)
    classifier = model.classifier()
    if remedy != "none":
        arrays = trial.remedy(remedy).classifier()
        classifier = LinearClassifier(torch.from_numpy(arrays["weight"]), torch.from_numpy(arrays["bias"]))
    temperature = None
    if classifier and len(scores):
        temperature = fit_temperature(scores, targets)
        classifier = LinearClassifier(classifier.weight / temperature, classifier.bias / temperature)
    about = {"trial": trial.id, "method": trial.spec().method, "remedy": remedy, "temperature": temperature}
    model.export(folder, classifier, about)
    write_parquet(folder / SEEN_FILE, digests_seen_by(trial))
    return temperature
