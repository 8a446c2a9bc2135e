"""An SVM trial: walk the penalties upward on fixed features, and keep the best on validation."""

import time

import numpy as np
import torch

from storage.fs.paths import StoragePath
from storage.workspace.layout import History, TrialFolder
from trainables.backbones.timm_backbone import with_last_layer
from trainables.inference.features import Extractor
from trainables.linear.svm_solver import penalty_path
from trainables.metrics import class_names, percent, predict_among, restrict, targets_of
from trainables.outcome import Selected, write_outcome
from trainables.stopping import select, should_stop
from trainables.worker import Worker


def squared_hinge(scores: np.ndarray, targets: np.ndarray) -> float:
    """Return the mean over images of the squared hinge, summed over classes."""
    margins = -scores
    margins[np.arange(len(targets)), targets] *= -1
    return float(np.square(np.maximum(0, 1 - margins)).sum(dtype=np.float64) / len(targets))


def run_svm(folder: TrialFolder, worker: Worker) -> None:
    """Run the sweep and write its outcome."""
    began, spec, images = time.monotonic(), folder.spec(), folder.images()
    worker.prepare()
    validated = np.isin(class_names(images), spec.head) if spec.head else None
    extractor = Extractor.starting(spec.model, folder.cache)
    train, val, test = (
        torch.from_numpy(
            extractor.load(images[images["split"] == part], StoragePath(spec.images_root), worker)
        )
        for part in ("train", "val", "test")
    )
    val, val_targets = val.to(worker.device), targets_of(images, "val")
    history: History = []
    path = penalty_path(
        train, torch.from_numpy(targets_of(images, "train")), spec.svm.penalties, worker.device
    )
    for penalty, (weight, bias) in zip(spec.svm.penalties, path, strict=True):
        val_scores = torch.addmm(bias, val, weight.T).cpu().numpy()
        scores, targets = restrict(val_scores, val_targets, validated)
        accuracy = percent(predict_among(scores) == targets) or 0.0
        history.append(
            {"penalty": penalty, "val_loss": squared_hinge(scores, targets), "val_accuracy": accuracy}
        )
        folder.write_history(history)
        if select(history) == len(history) - 1:
            best = weight, bias, val_scores
        if should_stop(history, spec.svm.patience):
            break
    if (chosen := select(history)) is None:
        raise ValueError("The network's features are not finite. Check model.weights.")
    weight, bias, val_scores = best
    test_scores = torch.addmm(bias, test.to(worker.device), weight.T).cpu().numpy()
    state = with_last_layer(extractor.model, weight, bias)
    result = {
        "penalty": history[chosen]["penalty"],
        "penalty_at_end": len(spec.svm.penalties) > 1 and chosen in (0, len(spec.svm.penalties) - 1),
        "val_accuracy": history[chosen]["val_accuracy"],
        "timings": {"seconds": time.monotonic() - began},
    }
    write_outcome(folder, spec, images, Selected(state, val_scores, test_scores), result, worker)
