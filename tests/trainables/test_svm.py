import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.svm import LinearSVC

from benchmarks.svm import objective
from search_spaces.config.settings import Dataset
from tests.support import CPU, trial
from trainables.backbones.classifier import LinearClassifier
from trainables.inference.features import FeatureExtractor
from trainables.linear import svm_solver
from trainables.linear.logistic import logistic_path
from trainables.linear.svm_solver import penalty_path
from trainables.trial import run_trial

PENALTIES = [1e-4, 1e-2, 1, 10]


@pytest.mark.parametrize(("images", "width", "classes"), [(60, 200, 6), (600, 24, 10), (40, 8, 2)])
@pytest.mark.parametrize(
    "constants",
    [{}, {"EXACT_WORTH_PASSES": 0}, {"KERNEL_IMAGES": 0, "BLOCK_VALUES": {"cpu": 2000}}],
    ids=["usual", "iterative", "blocks"],
)
def test_the_path_matches_scikit_learn(images, width, classes, constants, monkeypatch):
    for name, value in constants.items():
        monkeypatch.setattr(svm_solver, name, value)
    rng = np.random.default_rng(0)
    targets = np.arange(images) % classes
    values = np.maximum(
        0, rng.normal(size=(classes, width))[targets] + rng.normal(0.5, 1, (images, width))
    ).astype(np.float32)
    values[1] = values[0]  # the same features under two labels
    path = svm_solver.penalty_path(torch.from_numpy(values), torch.from_numpy(targets), PENALTIES, CPU.device)
    for penalty, (weight, bias) in zip(PENALTIES, path, strict=True):
        fit = LinearSVC(C=penalty, dual=False, tol=1e-8, max_iter=5000).fit(values, targets)
        theirs = (
            np.concatenate([-part, part]) if classes == 2 else part for part in (fit.coef_, fit.intercept_)
        )
        expected = objective(values, targets, *theirs, penalty)
        assert objective(values, targets, weight.numpy(), bias.numpy(), penalty) == pytest.approx(
            expected, rel=1e-3
        )


@pytest.mark.parametrize(
    ("qualities", "penalty", "at_end", "steps"),
    [([-1, 0.5, 1, -1, -1, 1], 0.01, False, 5), ([1, 0.5, 0.4, 1, 1, 1], 0.0001, True, 3)],
)
def test_a_sweep_stops_and_selects_on_validation(
    tmp_path, images, monkeypatch, qualities, penalty, at_end, steps
):
    """Each penalty's scores are the right answers times its quality: perfect at 1, and all wrong at −1."""

    def one_hot_features(extractor, table, root, worker):
        return (np.tile(pd.get_dummies(table["image"].str[:2]).to_numpy(np.float32), 32) * 2 - 1).__getitem__

    def made_up_path(features, *_):
        return (LinearClassifier(quality * torch.eye(3, 96), torch.zeros(3)) for quality in qualities)

    monkeypatch.setattr(FeatureExtractor, "open", one_hot_features)
    monkeypatch.setattr("trainables.linear.svm.penalty_path", made_up_path)
    folder = trial(tmp_path, images, method="svm")
    run_trial(folder, CPU)
    result = folder.result()
    assert (result.penalty, result.penalty_at_end, result.accuracy) == (penalty, at_end, 100)
    assert len(folder.history()) == steps


def test_svms_learn_and_share_features_that_come_straight_from_the_originals(tmp_path, images, monkeypatch):
    large = trial(tmp_path, images, method="svm")
    run_trial(large, CPU)
    assert large.result().accuracy > 60
    assert not list(tmp_path.glob("cache/cropped-*"))
    monkeypatch.setattr(FeatureExtractor, "extract", None)
    small = trial(tmp_path, images, method="svm", dataset=Dataset(shape="uniform", classes=2, images=3))
    run_trial(small, CPU)
    assert small.scores()["test"].shape == (6, 2)


def test_both_solvers_take_features_that_are_mostly_always_zero():
    torch.manual_seed(0)
    targets = torch.arange(8).repeat(30)
    features = torch.zeros(240, 512)
    features[:, torch.randperm(512)[:25]] = (5 * torch.randn(8, 25))[targets].relu()
    *_, svm = penalty_path(features, targets, [1e-4, 1e-2, 1], torch.device("cpu"))
    (logistic,) = logistic_path(features, targets, 8, [100.0])
    for classifier in (svm, logistic):
        assert torch.equal(classifier.scores(features).argmax(dim=1), targets)
