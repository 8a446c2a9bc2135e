import numpy as np
import pytest
import torch
from sklearn.svm import LinearSVC

from benchmarks.svm import objective
from search_spaces.config.settings import Dataset
from tests.support import trial
from trainables.inference import features
from trainables.linear import svm_solver
from trainables.stopping import select
from trainables.trial import run_trial
from trainables.worker import Worker

CPU = Worker(torch.device("cpu"), 1)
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
    rng, targets = np.random.default_rng(0), np.arange(images) % classes
    values = np.maximum(
        0, rng.normal(size=(classes, width))[targets] + rng.normal(0.5, 1, (images, width))
    ).astype(np.float32)
    values[1] = values[0]  # the same features under two labels
    path = svm_solver.penalty_path(torch.from_numpy(values), torch.from_numpy(targets), PENALTIES, CPU.device)
    for penalty, (weight, bias) in zip(PENALTIES, path, strict=True):
        fit = LinearSVC(C=penalty, dual=False, tol=1e-8, max_iter=5000).fit(values, targets)
        theirs = (np.concatenate([-one, one]) if classes == 2 else one for one in (fit.coef_, fit.intercept_))
        expected = objective(values, targets, *theirs, penalty)
        assert objective(values, targets, weight.numpy(), bias.numpy(), penalty) == pytest.approx(
            expected, rel=1e-3
        )


def test_a_sweep_selects_on_validation_and_shares_features(tmp_path, images, monkeypatch):
    run_trial(large := trial(tmp_path, images, method="svm"), CPU)
    history, result = large.history(), large.result()
    assert result["penalty"] == history[select(history)]["penalty"] and result["accuracy"] > 60
    assert result["penalty_at_end"] == (result["penalty"] in (0.0001, 10))
    monkeypatch.setattr(features, "extract_features", None)
    run_trial(
        small := trial(tmp_path, images, method="svm", dataset=Dataset(shape="uniform", classes=2, images=3)),
        CPU,
    )
    assert small.scores()["test"].shape == (6, 2)
