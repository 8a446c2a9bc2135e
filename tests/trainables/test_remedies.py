import math

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from search_spaces.config.settings import Dataset
from search_spaces.remedies import remedies_to_fit
from storage.fs.tables import write_arrays, write_parquet
from tests.support import CPU, trial
from trainables.backbones.classifier import LinearClassifier
from trainables.metrics import fit_temperature
from trainables.posthoc import remedies
from trainables.posthoc.remedies import fit_remedies
from trainables.trial import run_trial

CLASSIFIER = LinearClassifier(torch.tensor([[3.0, 4.0], [0.0, 0.25]]), torch.tensor([1.0, 2.0]))
ONES = torch.ones(1, 2)
SKEWED = Dataset(shape="head_tail", classes=5, head_classes=2, head_images=20, tail_images=2)


def test_logit_adjust():
    scores = remedies.logit_adjust(CLASSIFIER, torch.tensor([0.9, 0.1]), 2).scores(ONES)[0]
    assert scores.tolist() == pytest.approx([8 + 0.21072, 2.25 + 4.60517], abs=1e-4)


def test_tau_norm():
    assert remedies.tau_norm(CLASSIFIER, 1).scores(ONES)[0].tolist() == pytest.approx([1.4, 1.0])
    assert remedies.tau_norm(CLASSIFIER, 0.5).scores(ONES)[0].tolist() == pytest.approx([7 / 5**0.5, 0.5])


def test_nearest_class_mean():
    # μ = (1, 1). Centred: (3, 0) and (0, 4) for class 0, whose unit mean is (1, 1) / √2; (−3, −4) for class 1.
    head = remedies.nearest_class_mean(torch.tensor([[4.0, 1], [1, 5], [-2, -3]]), torch.tensor([0, 0, 1]), 2)
    assert head.scores(torch.tensor([[2.0, 3.0]]))[0].tolist() == pytest.approx([3 / 2**0.5, -2.2])


def test_crt_is_class_balanced_logistic_regression():
    rng = np.random.default_rng(0)
    targets = np.repeat([0, 1, 2], [60, 12, 3])
    values = (rng.normal(size=(3, 4))[targets] + rng.normal(2, 1, (75, 4))).astype(np.float32)
    (head,) = remedies.retrain_classifier(torch.from_numpy(values), torch.from_numpy(targets), 3, [0.01])
    scaled = (values - values.mean(axis=0)) / values.var(axis=0, ddof=1).sum() ** 0.5
    expected = (
        LogisticRegression(C=1 / (0.01 * 75), class_weight="balanced", tol=1e-8)
        .fit(scaled, targets)
        .predict_proba(scaled)
    )
    assert head.scores(torch.from_numpy(values)).softmax(dim=1).numpy() == pytest.approx(expected, abs=2e-3)


def test_lws_evens_out_two_classes_that_look_alike():
    # Every image scores (4, 1). Under uniform sampling the best is a tie, and the nearest scales are ½ and 2.
    head = LinearClassifier(torch.tensor([[4.0], [1.0]]), torch.zeros(2))
    features = torch.ones(10, 1)
    *_, scaled = remedies.scale_classes(head, features, torch.tensor([0] * 9 + [1]), [0.1, 0.01, 0.001])
    assert scaled.weight.flatten().tolist() == pytest.approx([2, 2], abs=0.02)


def test_temperature():
    # 8 of 10 right at a margin of 1, with a twelfth of each target left to the other class: odds of 3 to 1.
    scores = np.tile(np.float32([1, 0]), (10, 1))
    assert fit_temperature(scores, np.array([0] * 8 + [1] * 2)) == pytest.approx(1 / math.log(3), rel=1e-3)
    assert fit_temperature(scores, np.zeros(10, int)) == pytest.approx(1 / math.log(11), rel=1e-3)


@pytest.mark.parametrize("method", ["svm", "finetune"])
def test_scrambling_the_test_labels_changes_no_choice(tmp_path, images, method):
    honest, scrambled = (
        trial(tmp_path / name, images, method=method, dataset=SKEWED, max_epochs=6) for name in "ab"
    )
    table = scrambled.images()
    tests = table["split"] == "test"
    table.loc[tests, "label"] = np.roll(table["label"][tests].to_numpy(), 4)
    write_parquet(scrambled.path / "images.parquet", table)
    for folder in (honest, scrambled):
        run_trial(folder, CPU)
        fit_remedies(folder, remedies_to_fit("best", folder.spec()), CPU)
    assert honest.result().accuracy != scrambled.result().accuracy
    assert honest.history() == scrambled.history()
    for name in remedies_to_fit("best", folder.spec()):
        assert honest.remedy(name).record.read() == scrambled.remedy(name).record.read()
        applied = honest.applied_remedy(name)
        assert np.array_equal(honest.scores(applied)["test"], scrambled.scores(applied)["test"])
    assert ("lws" in honest.best_remedy().tried) == (method == "finetune")


def with_known_scores(tmp_path, images, head_bias, sampling="natural"):
    """Train a trial, and then make its validation scores perfect but for a bias toward the two head classes."""
    folder = trial(tmp_path, images, dataset=SKEWED, sampling=sampling, max_epochs=1)
    run_trial(folder, CPU)
    val = np.eye(5, dtype=np.float32).repeat(2, axis=0) + head_bias * np.float32([1, 1, 0, 0, 0])
    write_arrays(folder.path / "scores.safetensors", {"val": val, "test": np.zeros((15, 5), np.float32)})
    return folder


@pytest.mark.parametrize(
    ("sampling", "tau", "shift"), [("natural", 0.5, 0.5 * math.log(10)), ("uniform", 0, 0)]
)
def test_logit_adjust_uses_the_frequencies_really_trained_under(tmp_path, images, sampling, tau, shift):
    folder = with_known_scores(tmp_path, images, head_bias=2, sampling=sampling)
    fit_remedies(folder, ["logit_adjust"], CPU)
    scores = folder.scores("logit_adjust")["test"][0]
    assert folder.remedy("logit_adjust").fitted().tau == tau
    assert scores[4] - scores[0] == pytest.approx(shift, abs=1e-5)


@pytest.mark.parametrize(("head_bias", "unrepaired", "picked"), [(2, 40, "logit_adjust"), (0, 100, "none")])
def test_best_picks_a_remedy_only_where_one_helps(tmp_path, images, head_bias, unrepaired, picked):
    folder = with_known_scores(tmp_path, images, head_bias)
    fit_remedies(folder, remedies_to_fit("best", folder.spec()), CPU)
    best = folder.best_remedy()
    assert best.tried["none"] == unrepaired
    assert (best.picked, best.val_accuracy) == (picked, 100)
