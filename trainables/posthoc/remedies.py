"""Fitting remedies to a finished trial. Every choice is made on validation data."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from search_spaces.remedies import FIXED_ADJUSTMENT, applicable_remedies, taus_to_try
from storage.workspace.records import BestRemedy, FittedRemedy, RemedyTry
from storage.workspace.scores import Scores, with_offsets
from storage.workspace.trial_folder import TrialFolder
from trainables.backbones.classifier import LinearClassifier
from trainables.data.trial_data import TrialData
from trainables.inference.features import FeatureExtractor
from trainables.inference.model import TrainedModel
from trainables.metrics import predict_among
from trainables.posthoc import rules
from trainables.recipes.sampling import class_frequencies
from trainables.worker import Worker

DECAYS = (1e-2, 1e-3, 1e-4, 1e-5)


class Candidate(NamedTuple):
    """The classifier that a remedy gives at one strength."""

    classifier: LinearClassifier
    tau: float | None = None
    decay: float | None = None


class FinishedTrial:
    """A finished trial, with its features loaded only if a remedy asks for them."""

    def __init__(self, folder: TrialFolder, worker: Worker) -> None:
        self.data = TrialData(folder)
        self.method = self.data.spec.method_info
        self._worker = worker
        self._model = TrainedModel(folder.model.url)
        classifier = self._model.saved.classifier()
        assert classifier, "planning refuses a remedy for any other network"
        self.classifier = classifier.copy_to(worker.device)
        self.train_targets = torch.from_numpy(self.data.targets["train"]).to(worker.device)
        self._stored_scores = folder.scores()
        self._features: dict[str, Tensor] = {}

    @cached_property
    def _extractor(self) -> FeatureExtractor:
        cache = self.data.folder.cache
        if self.method.trains_on_images:
            return self._model.extractor(cache, self._model.precision)
        return FeatureExtractor.of_backbone(self.data.spec.model, cache)

    def features(self, part: str) -> Tensor:
        """Return what enters the classifier for each image of a part."""
        if part not in self._features:
            features = self._extractor.load(self.data.images(part), self.data.images_root, self._worker)
            width = self.classifier.weight.shape[1]
            features = features.reshape(len(features), width)  # a part without images has no width of its own
            self._features[part] = self._model.head.classifier_inputs(features).to(self._worker.device)
        return self._features[part]

    def scores(self, classifier: LinearClassifier, part: str) -> Scores:
        """Score one part with another classifier. If only the bias differs, the stored scores serve."""
        if classifier.weight is self.classifier.weight:
            return with_offsets(
                self._stored_scores[part], (classifier.bias - self.classifier.bias).cpu().numpy()
            )
        return classifier.scores_to_keep(self.features(part))

    def val_accuracy(self, classifier: LinearClassifier) -> float | None:
        if not len(self.data.targets["val"]):
            return None
        return self.data.val_accuracy(self.scores(classifier, "val")[:])


def _logit_adjust(trial: FinishedTrial, taus: Sequence[float] = ()) -> Iterator[Candidate]:
    shares = class_frequencies(trial.data.class_counts, trial.data.spec.training.sampling)
    frequencies = torch.from_numpy(shares).to(trial.classifier.bias)
    for tau in taus or taus_to_try("logit_adjust", trial.method):
        yield Candidate(rules.logit_adjust(trial.classifier, frequencies, tau), tau=tau)


def _tau_norm(trial: FinishedTrial) -> Iterator[Candidate]:
    for tau in taus_to_try("tau_norm", trial.method):
        yield Candidate(rules.tau_norm(trial.classifier, tau), tau=tau)


def _ncm(trial: FinishedTrial) -> Iterator[Candidate]:
    classes = len(trial.data.classes)
    yield Candidate(rules.nearest_class_mean(trial.features("train"), trial.train_targets, classes))


def _crt(trial: FinishedTrial) -> Iterator[Candidate]:
    classes = len(trial.data.classes)
    classifiers = rules.retrain_classifier(trial.features("train"), trial.train_targets, classes, DECAYS)
    for decay, classifier in zip(DECAYS, classifiers, strict=True):
        yield Candidate(classifier, decay=decay)


def _lws(trial: FinishedTrial) -> Iterator[Candidate]:
    classifiers = rules.scale_classes(trial.classifier, trial.features("train"), trial.train_targets, DECAYS)
    for decay, classifier in zip(DECAYS, classifiers, strict=True):
        yield Candidate(classifier, decay=decay)


# Each yields its candidates from the mildest on, and the first of equals wins.
CANDIDATES: dict[str, Callable[[FinishedTrial], Iterator[Candidate]]] = {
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
    tries = [
        RemedyTry(
            tau=candidate.tau, decay=candidate.decay, val_accuracy=trial.val_accuracy(candidate.classifier)
        )
        for candidate in candidates
    ]
    best = max(range(len(tries)), key=lambda index: tries[index].val_accuracy or 0.0)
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
    accuracies = {"none": trial.val_accuracy(trial.classifier) or 0.0}
    for name in applicable_remedies(trial.data.spec):
        accuracies[name] = trial.data.folder.remedy(name).fitted().val_accuracy or 0.0
    picked = max(accuracies, key=lambda name: accuracies[name])
    return BestRemedy(picked=picked, val_accuracy=accuracies[picked], tried=accuracies)
