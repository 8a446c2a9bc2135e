"""The probe's classifiers, against independent implementations, and its choice among them."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn import functional

from search_spaces.config.settings import Probe
from tests.support import CPU, trial
from trainables.linear.probe_choice import ProbeCandidate, choose_classifier, fit_candidates
from trainables.linear.whitened_means import whitened_means
from trainables.trial import run_trial

COUNTS = [60, 30, 12, 5, 2]


def clusters(counts=COUNTS, width=12, noise=1.0):
    generator = torch.Generator().manual_seed(0)
    targets = torch.repeat_interleave(torch.arange(len(counts)), torch.tensor(counts))
    centres = torch.randn(len(counts), width, generator=generator)
    features = centres[targets] + noise * torch.randn(len(targets), width, generator=generator)
    return features, targets


def images_of(targets, groups=""):
    digests = [f"{number:032x}" for number in range(len(targets))]
    return pd.DataFrame(
        {"image": digests, "digest": digests, "label": targets.numpy().astype(str), "group": groups}
    )


@pytest.mark.parametrize("penalty", [1.0, 100.0])
def test_logistic_regression_is_scikit_learns_less_the_log_of_the_class_shares(penalty):
    features, targets = clusters()
    unit = functional.normalize(features)
    (classifier,) = fit_candidates(unit, targets, [ProbeCandidate(penalty=penalty)])
    reference = LogisticRegression(C=penalty, tol=1e-8, max_iter=5000).fit(unit.double(), targets)
    expected = torch.tensor(reference.decision_function(unit.double()) - np.log(COUNTS)).softmax(dim=1)
    assert classifier.scores(unit).softmax(dim=1).numpy() == pytest.approx(expected.numpy(), abs=0.02)


@pytest.mark.parametrize("width", [12, 2 * sum(COUNTS)])
def test_whitened_means_rank_classes_by_the_cosine_after_whitening(width):
    features, targets = clusters(width=width)
    points = features.double().numpy()
    means = np.stack([points[targets == index].mean(axis=0) for index in range(len(COUNTS))])
    within = np.cov((points - means[targets]).T, bias=True)
    values, vectors = np.linalg.eigh(0.7 * within + 0.3 * np.trace(within) / width * np.eye(width))
    whiten = vectors / np.sqrt(values)
    cosines = (points @ whiten) @ (means @ whiten).T / np.linalg.norm(means @ whiten, axis=1)
    (classifier,) = whitened_means(features, targets, len(COUNTS), [0.3])
    assert (classifier.scores(features).argsort(dim=1).numpy() == cosines.argsort(axis=1)).all()


def test_allowing_for_noise_gives_rare_classes_the_cosines_of_common_ones():
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(2, 20_000, generator=generator)
    targets = torch.tensor([0] * 50 + [1] * 2)
    known, new = (
        centres[rows] + 1.5**0.5 * torch.randn(len(rows), 20_000, generator=generator)
        for rows in (targets, torch.arange(2))
    )
    plain, allowing = fit_candidates(
        known, targets, [ProbeCandidate(shrinkage=1.0), ProbeCandidate(shrinkage=1.0, noise=1.5)]
    )
    common, rare = plain.scores(new).diagonal().tolist()
    assert rare < 0.8 * common
    common, rare = allowing.scores(new).diagonal().tolist()
    assert rare == pytest.approx(common, rel=0.07)


def test_the_usual_classifier_stays_unless_another_clearly_wins():
    features, targets = clusters(noise=0.1)
    assert choose_classifier(features, targets, images_of(targets), Probe(), seed=0).candidate.penalty == 100


def test_whitening_wins_where_one_direction_drowns_the_others():
    features, targets = clusters([40] * 5, noise=0.2)
    features[:, 0] += 60 * torch.randn(len(features), generator=torch.Generator().manual_seed(1))
    probe = Probe(shrinkage=0.001, penalty=1.0)
    assert (
        choose_classifier(features, targets, images_of(targets), probe, seed=0).candidate.classifier
        == "means"
    )


@pytest.mark.parametrize("telling_layer", [0, 1])
def test_a_probe_of_several_layers_finds_whichever_tells_the_classes_apart(telling_layer):
    features, targets = clusters([30] * 5, noise=0.2)
    layers = list(torch.randn(2, *features.shape, generator=torch.Generator().manual_seed(1)))
    layers[telling_layer] = features
    widths = [features.shape[1]] * 2
    choice = choose_classifier(torch.cat(layers, dim=1), targets, images_of(targets), Probe(), 0, widths)
    assert choice.class_accuracy > 95


def test_the_choice_is_cross_validated_by_group():
    # Each photographer's images are alike, and say nothing of their class.
    features, photographers = clusters([8] * 24, width=40, noise=0.01)
    targets = photographers % 2
    by_group = choose_classifier(
        features, targets, images_of(targets, photographers.numpy().astype(str)), Probe(), 0
    )
    by_image = choose_classifier(features, targets, images_of(targets), Probe(), 0)
    assert by_image.class_accuracy == 100
    assert by_group.class_accuracy < 80


@pytest.mark.parametrize("classifier", ["means", "logistic"])
def test_classes_of_one_image_are_learnt(classifier):
    features, targets = clusters([1] * 6)
    choice = choose_classifier(features, targets, images_of(targets), Probe(classifier=classifier), seed=0)
    (fitted,) = fit_candidates(functional.normalize(features), targets, [choice.candidate])
    assert choice.class_accuracy is None
    assert fitted.scores(functional.normalize(features)).argmax(dim=1).tolist() == targets.tolist()


def test_frozen_trials_share_one_copy_of_their_backbone(tmp_path, images):
    for method in ("probe", "svm"):
        folder = trial(tmp_path, images, method=method)
        run_trial(folder, CPU)
        assert len((folder.model / "model.safetensors").read()) < 5000
    assert len(list(tmp_path.glob("backbones/*/model.safetensors"))) == 1
