"""A trial's model with a remedy and a temperature folded into its classifier."""

import numpy as np
import torch

from storage.fs.paths import StoragePath
from storage.fs.tables import write_parquet
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.classifier import LinearClassifier, linear_classifier_name, state_with_classifier
from trainables.backbones.libraries import load_model, open_backbone
from trainables.data.trial_data import TrialData
from trainables.inference.model_folder import SEEN_FILE, digests_seen_by

LOG_TEMPERATURE_LIMIT = 7.0


def fit_temperature(scores: np.ndarray, targets: np.ndarray) -> float:
    """Find the divisor of the scores that minimises cross-entropy (Guo et al. 2017).

    As in Platt's scaling, the targets leave room for one mistake in n + 2: a validation set without a mistake
    would otherwise drive every probability to 1.
    """
    logits = torch.from_numpy(scores)
    true_columns = torch.from_numpy(targets)[:, None]
    true_scores = logits.gather(1, true_columns)[:, 0]
    best_wrong_scores = logits.scatter(1, true_columns, -torch.inf).max(dim=1).values
    doubt = 1 / (len(targets) + 2)
    wanted_score = ((1 - doubt) * true_scores + doubt * best_wrong_scores).mean()
    # The loss is least where the expected score equals the wanted one, which bisection finds.
    low = -LOG_TEMPERATURE_LIMIT
    high = LOG_TEMPERATURE_LIMIT
    for _ in range(30):
        middle = (low + high) / 2
        expected_score = ((logits / np.exp(middle)).softmax(dim=1) * logits).sum(dim=1).mean()
        if expected_score > wanted_score:
            low = middle
        else:
            high = middle
    return float(np.exp(middle))


def write_calibrated_model(trial: TrialFolder, remedy: str, folder: StoragePath) -> float | None:
    """Write the model folder, and return its temperature if it could have one."""
    data = TrialData(trial)
    model = load_model(trial.model)
    val_scores = trial.scores(remedy)["val"]
    state = dict(model.network.state_dict())
    temperature = None
    if linear_classifier_name(model.network) and len(val_scores):
        weight, bias = LinearClassifier.of(model.network)
        if remedy != "none":
            arrays = trial.remedy(remedy).classifier()
            weight = torch.from_numpy(arrays["weight"])
            bias = torch.from_numpy(arrays["bias"])
        temperature = fit_temperature(val_scores, data.targets["val"])
        state = state_with_classifier(
            model.network, LinearClassifier(weight / temperature, bias / temperature)
        )
    about = {"trial": trial.id, "method": data.spec.method, "remedy": remedy, "temperature": temperature}
    open_backbone(model.backbone).save(folder, state, model.classes, about)
    write_parquet(folder / SEEN_FILE, digests_seen_by(trial))
    return temperature
