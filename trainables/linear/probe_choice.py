"""Choosing a probe's classifier, by cross-validation by group inside the training images."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from search_spaces.config.settings import Probe
from search_spaces.config.study import Split
from search_spaces.splits.folds import NO_FOLD, deal_folds
from search_spaces.splits.parts import group_keys
from storage.workspace.records import HistoryRow
from storage.workspace.scores import MANY_SCORES, sample_of_rows
from trainables.backbones.classifier import LinearClassifier
from trainables.backbones.network import to_unit_length
from trainables.linear.logistic import ROUGH_TOLERANCE, TOLERANCE, blended, fit_blend, logistic_path
from trainables.linear.whitened_means import allow_for_noise, whitened_means
from trainables.metrics import class_accuracies, class_accuracy, fit_temperature, predict_among

INNER_FOLDS = 3
RANDOM_FOLDS = 5
SHRINKAGES = (0.2, 0.5, 0.8)
PENALTIES = (10.0, 100.0, 1000.0)
# In standard errors. With five rivals, one of them often leads by a single standard error through chance alone.
CLEAR_GAIN = 2
# The choice is made on a sample of a large collection. The chosen classifier is then fitted to all of it.
MOST_CLASSES = 400
MOST_IMAGES = 8000
# Triage calls an image unknown by its largest score, at about this quantile.
LOW_QUANTILE = 0.075


@dataclass(frozen=True)
class ProbeCandidate:
    """Whitened class means at a `shrinkage`, or else logistic regression at a `penalty`. It sees only `columns`."""

    shrinkage: float | None = None
    penalty: float | None = None
    columns: range | None = None
    noise: float = 0.0  # as `allow_for_noise` takes it

    @property
    def classifier(self) -> str:
        return "means" if self.shrinkage else "logistic"


# All layers side by side. Among thousands of features, noise is much of a rare class's mean.
JOINED_LAYERS = ProbeCandidate(shrinkage=0.3, noise=2.0)


@dataclass(frozen=True)
class Blend:
    """A weighted sum of candidates' scores."""

    members: tuple[ProbeCandidate, ...]
    weights: tuple[float, ...]
    classifier: ClassVar[str] = "blend"
    shrinkage: ClassVar[float] = SHRINKAGES[1]
    penalty: ClassVar[float] = PENALTIES[1]


@dataclass(frozen=True)
class Choice:
    """The chosen candidate. If anything could be measured, also its calibration, and a row for each candidate."""

    candidate: ProbeCandidate | Blend
    temperature: float = 1.0
    low_score: float = 0.0  # the `LOW_QUANTILE` of held-out images' largest scores
    class_accuracy: float | None = None
    history: tuple[HistoryRow, ...] = ()

    def standardise(self, classifier: LinearClassifier) -> LinearClassifier:
        """Scale and shift the scores, which changes no prediction.

        Folds may choose other candidates than the final model does, and their thresholds must still fit its scores.
        """
        return LinearClassifier(
            classifier.weight / self.temperature, (classifier.bias - self.low_score) / self.temperature
        )


def fit_chosen(
    features: Tensor, targets: Tensor, chosen: ProbeCandidate | Blend, tolerance: float = TOLERANCE
) -> LinearClassifier:
    """Fit a candidate, or a blend's members, to centred features of unit length."""
    if isinstance(chosen, ProbeCandidate):
        return fit_candidates(features, targets, [chosen], tolerance)[0]
    return blended(fit_candidates(features, targets, chosen.members, tolerance), chosen.weights)


def fit_candidates(
    features: Tensor, targets: Tensor, candidates: Sequence[ProbeCandidate], tolerance: float = TOLERANCE
) -> list[LinearClassifier]:
    """Fit each candidate to its own columns. Its weights for the others are zero."""
    fitted = {}
    for columns in dict.fromkeys(candidate.columns for candidate in candidates):
        own = sorted(
            (each for each in candidates if each.columns == columns), key=lambda each: not each.shrinkage
        )
        seen = features if columns is None else features[:, columns.start : columns.stop].contiguous()
        padding = (0, 0) if columns is None else (columns.start, features.shape[1] - columns.stop)
        for candidate, classifier in zip(
            own, _fit_to_all_columns(seen, targets, own, tolerance), strict=True
        ):
            weight, bias = allow_for_noise(classifier, torch.bincount(targets), candidate.noise)
            fitted[candidate] = LinearClassifier(functional.pad(weight, padding), bias)
    return [fitted[candidate] for candidate in candidates]


def _fit_to_all_columns(
    features: Tensor, targets: Tensor, candidates: Sequence[ProbeCandidate], tolerance: float
) -> list[LinearClassifier]:
    """The candidates with a shrinkage come first."""
    counts = torch.bincount(targets)
    shrinkages = [candidate.shrinkage for candidate in candidates if candidate.shrinkage]
    penalties = [candidate.penalty for candidate in candidates if candidate.penalty]
    classifiers = whitened_means(features, targets, len(counts), shrinkages) if shrinkages else []
    if penalties:
        log_shares = (counts / counts.sum()).log()
        for weight, bias in logistic_path(features, targets, len(counts), penalties, tolerance):
            # Without the classes' shares in the bias, rare classes are not shunned.
            classifiers.append(LinearClassifier(weight, bias - log_shares))
    return classifiers


def choose_classifier(
    features: Tensor,
    targets: Tensor,
    images: pd.DataFrame,
    probe: Probe,
    seed: int,
    layer_widths: Sequence[int] = (),
) -> Choice:
    """Take the candidate with the best class-averaged accuracy, if it clearly beats the usual one.

    Rare classes make that accuracy noisy, and always taking the highest would cost more than it gains. With several
    layers, the candidates see the last, and a blend with the means of all is taken if it does at least as well.
    """
    blends = bool(layer_widths) and probe.classifier == "best"
    last = range(sum(layer_widths[:-1]), sum(layer_widths)) if blends else None
    shrinkages = [probe.shrinkage] if probe.shrinkage else SHRINKAGES
    means = [ProbeCandidate(shrinkage=value, columns=last) for value in shrinkages]
    logistic = [
        ProbeCandidate(penalty=value, columns=last)
        for value in ([probe.penalty] if probe.penalty else PENALTIES)
    ]
    candidates = {"best": means + logistic, "means": means, "logistic": logistic}[probe.classifier]
    usual_kind = means if probe.classifier == "means" else logistic
    usual = usual_kind[len(usual_kind) // 2]
    members = [JOINED_LAYERS, means[len(means) // 2], usual] if blends else []

    rows = _sample(targets.cpu().numpy())
    # By digest, since paths are no part of a trial's id.
    sample = images.iloc[rows].assign(image=lambda table: table["digest"])
    folds = deal_folds(sample, Split(folds=INNER_FOLDS, scope="collection", seed=seed))

    if not folds.any():
        return Choice(usual)

    _, sample_targets = targets[rows].unique(return_inverse=True)
    tried = list(dict.fromkeys(candidates + members))
    all_scores, tested_targets = _cross_validate(features[rows], sample_targets, folds, layer_widths, tried)
    scores: dict[ProbeCandidate | Blend, np.ndarray] = {
        each: all_scores[tried.index(each)] for each in candidates
    }
    accuracies = {candidate: class_accuracy(own, tested_targets) for candidate, own in scores.items()}
    best = max(candidates, key=lambda candidate: accuracies[candidate])
    error = _standard_error_of_gain(scores[best], scores[usual], tested_targets)
    chosen: ProbeCandidate | Blend = (
        best if accuracies[best] - accuracies[usual] > CLEAR_GAIN * error else usual
    )
    if members:
        blend, blend_scores = _blend(
            members, all_scores[[tried.index(each) for each in members]], tested_targets
        )
        scores[blend] = blend_scores
        accuracies[blend] = class_accuracy(blend_scores, tested_targets)
        chosen = blend if accuracies[blend] >= accuracies[chosen] else chosen
    return Choice(
        chosen,
        temperature=fit_temperature(scores[chosen], tested_targets),
        low_score=float(np.quantile(scores[chosen].max(axis=1), LOW_QUANTILE)),
        class_accuracy=accuracies[chosen],
        history=tuple(
            HistoryRow(shrinkage=candidate.shrinkage, penalty=candidate.penalty, val_accuracy=accuracy)
            for candidate, accuracy in accuracies.items()
        ),
    )


def _blend(
    members: Sequence[ProbeCandidate], scores: np.ndarray, targets: np.ndarray
) -> tuple[Blend, np.ndarray]:
    weights = np.array(fit_blend(torch.from_numpy(scores), torch.from_numpy(targets)), np.float32)
    blend = Blend(tuple(itertools.compress(members, weights)), tuple(weights[weights > 0].tolist()))
    return blend, np.tensordot(weights, scores, 1)


def score_random_folds(
    features: Tensor, targets: Tensor, images: pd.DataFrame, choice: Choice, layer_widths: Sequence[int]
) -> tuple[float, dict[str, np.ndarray]] | None:
    """Cross-validate without regard to groups, on the classes that folds by group can measure too.

    Return the class-averaged accuracy, and the `rows`, `folds` and `scores` of as many images as thresholds need.
    """
    group_counts = group_keys(images).groupby(images["label"]).transform("nunique").to_numpy()
    folds = deal_folds(images.assign(image=images["digest"], group=""), Split(folds=RANDOM_FOLDS))
    folds[group_counts < 2] = NO_FOLD
    if not folds.any():
        return None

    rows, predicted, kept_rows, kept_scores = [], [], [], []
    for is_held_out, unit in _folds_with_unit_features(features, folds, layer_widths):
        fitted = fit_chosen(unit[~is_held_out], targets[~is_held_out], choice.candidate, ROUGH_TOLERANCE)
        scores = choice.standardise(fitted).scores_to_keep(unit[is_held_out])
        rows.append(np.flatnonzero(is_held_out.numpy()))
        predicted.append(predict_among(scores))
        sample = sample_of_rows(scores, MANY_SCORES // RANDOM_FOLDS)
        kept_rows.append(rows[-1][sample])
        kept_scores.append(scores[sample])
    own, kept = targets.cpu().numpy(), np.concatenate(kept_rows)
    accuracies = class_accuracies(np.concatenate(predicted), own[np.concatenate(rows)], own.max() + 1)
    return float(np.nanmean(accuracies)), {
        "rows": kept,
        "folds": folds[kept],
        "scores": np.concatenate(kept_scores),
    }


def _sample(targets: np.ndarray) -> np.ndarray:
    """Pick the rows to cross-validate on: classes spread over all sizes, and the first images of each."""
    counts = np.bincount(targets)
    by_size = np.argsort(-counts, kind="stable")
    classes = by_size[:: math.ceil(len(counts) / MOST_CLASSES)]
    cap = counts.max()
    while np.minimum(counts[classes], cap).sum() > MOST_IMAGES:
        cap = cap * 3 // 4
    position_in_class = pd.Series(targets).groupby(targets).cumcount().to_numpy()
    return np.flatnonzero(np.isin(targets, classes) & (position_in_class < cap))


def _folds_with_unit_features(
    features: Tensor, folds: np.ndarray, layer_widths: Sequence[int]
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield which rows each fold holds out, and all the features as its other rows centre them."""
    for fold in np.unique(folds[folds != NO_FOLD]):
        is_held_out = torch.from_numpy(folds == fold)
        yield is_held_out, to_unit_length(features, features[~is_held_out].mean(dim=0), layer_widths)


def _cross_validate(
    features: Tensor,
    targets: Tensor,
    folds: np.ndarray,
    layer_widths: Sequence[int],
    tried: Sequence[ProbeCandidate],
) -> tuple[np.ndarray, np.ndarray]:
    """Score the images that have a fold, by each candidate as it is fitted without it. Return their targets too."""
    scores_by_fold = []
    targets_by_fold = []
    for is_held_out, unit in _folds_with_unit_features(features, folds, layer_widths):
        classifiers = fit_candidates(unit[~is_held_out], targets[~is_held_out], tried, ROUGH_TOLERANCE)
        scores_by_fold.append(
            torch.stack([classifier.scores(unit[is_held_out]) for classifier in classifiers])
        )
        targets_by_fold.append(targets[is_held_out])
    return torch.cat(scores_by_fold, dim=1).cpu().numpy(), torch.cat(targets_by_fold).cpu().numpy()


def _standard_error_of_gain(scores: np.ndarray, other_scores: np.ndarray, targets: np.ndarray) -> float:
    """Estimate, in points, how far chance moves the difference of two class-averaged accuracies."""
    counts = np.bincount(targets)
    weights = 100 / np.count_nonzero(counts) / counts[targets]
    only_one_is_right = (predict_among(scores) == targets) != (predict_among(other_scores) == targets)
    return float(np.sqrt(np.square(weights[only_one_is_right]).sum()))
