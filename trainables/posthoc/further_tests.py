"""Scoring a finished trial on a further test set, as it is and under its remedies."""

from collections.abc import Sequence

import pandas as pd
import torch

from storage.fs.paths import StoragePath
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.classifier import LinearClassifier
from trainables.posthoc.finished import FinishedTrial
from trainables.worker import Worker


def score_test_set(
    folder: TrialFolder,
    remedies: Sequence[str],
    test_id: str,
    images: pd.DataFrame,
    root: StoragePath,
    worker: Worker,
) -> None:
    """Store the scores of those images whose label is a class of the trial."""
    worker.set_threads()
    trial = FinishedTrial(folder, worker)
    features = trial.features_of(images[images["label"].isin(trial.data.classes)], root)
    for remedy in remedies:
        if remedy != "none":
            arrays = folder.remedy(remedy).classifier()
            classifier = LinearClassifier(torch.tensor(arrays["weight"]), torch.tensor(arrays["bias"]))
            scores = classifier.copy_to(worker.device).scores_to_keep(features)
        elif trial.has_linear_classifier:
            scores = trial.classifier.scores_to_keep(features)
        else:  # such a network is all encoder
            scores = features.cpu().numpy()
        folder.write_test_scores(test_id, remedy, scores)
