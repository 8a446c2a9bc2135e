"""A trial's model with a remedy and a temperature folded into its last layer."""

import numpy as np
import torch

from storage.fs.paths import StoragePath
from storage.fs.tables import write_parquet
from storage.workspace.layout import TrialFolder, read_arrays
from trainables.backbones.timm_backbone import last_layer, last_layer_name, with_last_layer
from trainables.inference.model_folder import SEEN, load_model, save_model
from trainables.metrics import targets_of


def fit_temperature(scores: np.ndarray, targets: np.ndarray) -> float:
    """Find the divisor of the scores that minimises cross-entropy (Guo et al. 2017).

    As in Platt's scaling, the targets leave room for one mistake in n + 2: a validation set without a mistake
    would otherwise drive every probability to 1.
    """
    values, doubt = torch.from_numpy(scores), 1 / (len(targets) + 2)
    true = values[torch.arange(len(targets)), torch.from_numpy(targets)]
    rival = values.scatter(1, torch.from_numpy(targets)[:, None], -torch.inf).max(dim=1).values
    wanted = ((1 - doubt) * true + doubt * rival).mean()
    low, high = -7.0, 7.0
    for _ in range(30):  # the loss is least where the expected score equals the wanted one
        middle = (low + high) / 2
        expected = ((values / np.exp(middle)).softmax(dim=1) * values).sum(dim=1).mean()
        low, high = (middle, high) if expected > wanted else (low, middle)
    return float(np.exp(middle))


def write_calibrated(trial: TrialFolder, remedy: str, folder: StoragePath) -> float | None:
    """Write the model folder, and return its temperature if it could have one."""
    classifier, val = load_model(trial.model), trial.scores(remedy)["val"]
    state, temperature = dict(classifier.model.state_dict()), None
    if last_layer_name(classifier.model) and len(val):
        weight, bias = last_layer(classifier.model)
        if remedy != "none":
            head = read_arrays(trial.remedy(remedy) / "head.safetensors")
            weight, bias = torch.from_numpy(head["weight"]), torch.from_numpy(head["bias"])
        temperature = fit_temperature(val, targets_of(trial.images(), "val"))
        state = with_last_layer(classifier.model, weight / temperature, bias / temperature)
    about = {"trial": trial.id, "method": trial.spec().method, "remedy": remedy, "temperature": temperature}
    save_model(folder, state, classifier.network, classifier.classes, about)
    write_parquet(folder / SEEN, trial.images().query("split != 'test'")[["digest"]])
    return temperature
