"""Fitting remedies to a finished trial. Every choice is made on validation data."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from search_spaces.config.settings import FIXED_ADJUSTMENT
from search_spaces.remedies import applicable_remedies, taus_to_try
from storage.progress import heartbeat
from storage.workspace.records import BestRemedy, FittedRemedy, RemedyTry
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.classifier import LinearClassifier
from trainables.metrics import predict_among
from trainables.posthoc.finished import FinishedTrial
from trainables.recipes.losses import class_frequencies
from trainables.worker import Worker

BLOCK_IMAGES = 16384


DECAYS = (1e-2, 1e-3, 1e-4, 1e-5)


def logit_adjust(classifier: LinearClassifier, frequencies: Tensor, tau: float) -> LinearClassifier:
    """Predict from z − τ·log π (Menon et al. 2021)."""
    return LinearClassifier(classifier.weight, classifier.bias - tau * frequencies.log())


def tau_norm(classifier: LinearClassifier, tau: float) -> LinearClassifier:
    """Divide each class's weights by ‖w‖^τ, and drop the bias (Kang et al. 2020)."""
    norms = classifier.weight.norm(dim=1, keepdim=True).clamp(min=1e-12)
    return LinearClassifier(classifier.weight / norms**tau, torch.zeros_like(classifier.bias))


def nearest_class_mean(features: Tensor, targets: Tensor, classes: int) -> LinearClassifier:
    """Score by (x − μ)·m, with m the unit-length class mean of centred, normalised features (Kang et al.)."""
    centre = features.mean(dim=0)
    sums = features.new_zeros(classes, features.shape[1])
    for rows, labels in zip(features.split(BLOCK_IMAGES), targets.split(BLOCK_IMAGES), strict=True):
        sums.index_add_(0, labels, functional.normalize(rows - centre, dim=1))
    means = functional.normalize(sums, dim=1)
    return LinearClassifier(means, -means @ centre)


def retrain_classifier(
    features: Tensor, targets: Tensor, classes: int, decays: Sequence[float]
) -> Iterator[LinearClassifier]:
    """Fit a new classifier under uniform sampling, for each weight decay in turn (Kang et al.'s cRT)."""
    centre = features.mean(dim=0)
    # Dividing by the features' spread makes a decay mean the same for any backbone.
    spread = features.var(dim=0).sum().sqrt().clamp(min=1e-12)
    weight = features.new_zeros(classes, features.shape[1], requires_grad=True)
    bias = features.new_zeros(classes, requires_grad=True)

    def current_classifier() -> LinearClassifier:
        return LinearClassifier(weight / spread, bias - weight @ centre / spread)

    for decay in decays:
        yield _fit_uniformly(current_classifier, [weight, bias], decay, features, targets)


def scale_classes(
    classifier: LinearClassifier, features: Tensor, targets: Tensor, decays: Sequence[float]
) -> Iterator[LinearClassifier]:
    """Learn one scale per class under uniform sampling, for each pull toward 1 (Kang et al.'s LWS)."""
    log_scales = torch.zeros_like(classifier.bias, requires_grad=True)

    def current_classifier() -> LinearClassifier:
        return LinearClassifier(
            classifier.weight * log_scales.exp()[:, None], classifier.bias * log_scales.exp()
        )

    for decay in decays:
        yield _fit_uniformly(current_classifier, [log_scales], decay, features, targets)


def _fit_uniformly(
    current_classifier: Callable[[], LinearClassifier],
    parameters: list[Tensor],
    decay: float,
    features: Tensor,
    targets: Tensor,
) -> LinearClassifier:
    """Minimise the cross-entropy that uniform sampling has on average, with decay on the first parameter."""
    counts = torch.bincount(targets)
    image_weights = 1 / (len(counts) * counts[targets])
    blocks = list(
        zip(
            features.split(BLOCK_IMAGES),
            targets.split(BLOCK_IMAGES),
            image_weights.split(BLOCK_IMAGES),
            strict=True,
        )
    )
    optimizer = torch.optim.LBFGS(parameters, max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        total = decay / 2 * parameters[0].square().sum()
        total.backward()
        for rows, labels, weights in blocks:
            heartbeat()
            scores = current_classifier().scores(rows)
            loss = functional.cross_entropy(scores, labels, reduction="none") @ weights
            loss.backward()
            total = total.detach() + loss.detach()
        return total

    optimizer.step(closure)
    weight, bias = current_classifier()
    return LinearClassifier(weight.detach().clone(), bias.detach().clone())


class RemedyCandidate(NamedTuple):
    """The classifier that a remedy gives at one strength."""

    classifier: LinearClassifier
    tau: float | None = None
    decay: float | None = None


def _logit_adjust(trial: FinishedTrial, taus: Sequence[float] = ()) -> Iterator[RemedyCandidate]:
    shares = class_frequencies(trial.data.class_counts, trial.data.spec.training.sampling)
    frequencies = torch.from_numpy(shares).to(trial.classifier.bias)
    for tau in taus or taus_to_try("logit_adjust", trial.method):
        yield RemedyCandidate(logit_adjust(trial.classifier, frequencies, tau), tau=tau)


def _tau_norm(trial: FinishedTrial) -> Iterator[RemedyCandidate]:
    for tau in taus_to_try("tau_norm", trial.method):
        yield RemedyCandidate(tau_norm(trial.classifier, tau), tau=tau)


def _ncm(trial: FinishedTrial) -> Iterator[RemedyCandidate]:
    classes = len(trial.data.classes)
    yield RemedyCandidate(nearest_class_mean(trial.features("train"), trial.train_targets, classes))


def _crt(trial: FinishedTrial) -> Iterator[RemedyCandidate]:
    classes = len(trial.data.classes)
    classifiers = retrain_classifier(trial.features("train"), trial.train_targets, classes, DECAYS)
    for decay, classifier in zip(DECAYS, classifiers, strict=True):
        yield RemedyCandidate(classifier, decay=decay)


def _lws(trial: FinishedTrial) -> Iterator[RemedyCandidate]:
    classifiers = scale_classes(trial.classifier, trial.features("train"), trial.train_targets, DECAYS)
    for decay, classifier in zip(DECAYS, classifiers, strict=True):
        yield RemedyCandidate(classifier, decay=decay)


# Each yields its candidates from the mildest on, and the first of equals wins.
CANDIDATES: dict[str, Callable[[FinishedTrial], Iterator[RemedyCandidate]]] = {
    "logit_adjust": _logit_adjust,
    "tau_norm": _tau_norm,
    "ncm": _ncm,
    "crt": _crt,
    "lws": _lws,
    FIXED_ADJUSTMENT: lambda trial: _logit_adjust(trial, taus=[1.0]),
}


def fit_remedies(folder: TrialFolder, names: Sequence[str], worker: Worker) -> None:
    """Fit and store those of these remedies that the trial lacks."""
    worker.set_threads()
    trial = FinishedTrial(folder, worker)
    for name in names:
        if folder.has_remedy(name):
            continue
        if name == "best":
            folder.write_best_remedy(_pick_best(trial))
        else:
            _fit_remedy(trial, name)


def _fit_remedy(trial: FinishedTrial, name: str) -> None:
    candidates = list(CANDIDATES[name](trial))
    rows = [
        trial.data.validation_row(trial.scores(each.classifier, "val")[:], briefly=True)
        for each in candidates
    ]
    tries = [
        RemedyTry(tau=candidate.tau, decay=candidate.decay, val_accuracy=row.val_accuracy)
        for candidate, row in zip(candidates, rows, strict=True)
    ]
    best = max(range(len(rows)), key=lambda index: rows[index].merit)
    classifier = candidates[best].classifier
    predictions_by_tau = None
    if candidates[best].tau is not None:  # only for the report's picture of the trade between head and tail
        predictions_by_tau = np.stack(
            [predict_among(trial.scores(candidate.classifier, "test")) for candidate in candidates]
        )
    trial.data.folder.remedy(name).write(
        fitted=FittedRemedy(**vars(tries[best]), tried=tuple(tries)),
        classifier={"weight": classifier.weight.cpu().numpy(), "bias": classifier.bias.cpu().numpy()},
        scores={part: trial.scores(classifier, part) for part in ("val", "test")},
        predictions_by_tau=predictions_by_tau,
    )


def _pick_best(trial: FinishedTrial) -> BestRemedy:
    data = trial.data
    rows = {
        name: data.validation_row(data.folder.scores(name)["val"][:], briefly=True)
        for name in ("none", *applicable_remedies(data.spec))
    }
    accuracies = {name: row.val_accuracy or 0.0 for name, row in rows.items()}
    picked = max(rows, key=lambda name: rows[name].merit)
    return BestRemedy(picked=picked, val_accuracy=accuracies[picked], tried=accuracies)
