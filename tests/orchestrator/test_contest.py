"""The accuracy that is stated for the winner among cells that the folds compare."""

import numpy as np
import pandas as pd
import pytest

from orchestrator.analysis.results.model_selection import ModelSelection
from orchestrator.analysis.results.model_summary import summarise_model
from tests.orchestrator.finished import made_up

RIVALS = {"grid": {"training.lr": [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]}}


@pytest.fixture
def on_folds(study, tmp_path):
    def write(experiments, sizes):
        rows = [
            (f"{label}/{number}.jpg", f"k{label}")
            for label, size in enumerate(sizes)
            for number in range(size)
        ]
        pd.DataFrame(rows, columns=["image", "label"]).to_csv(tmp_path / "m.csv", index=False)
        return study(experiments, collection="m.csv", split={"folds": 5}, training={"select": "last"})

    return write


def stated(results):
    return summarise_model(results.featured.best_run, results).class_accuracy.value


def test_the_luck_of_the_best_of_equals_is_taken_off(on_folds):
    results = made_up(on_folds({"a": RIVALS}, [30] * 10), lambda counts: np.full(len(counts), 0.4))
    rng = np.random.default_rng(0)
    won, allowed = [], []
    for _ in range(60):
        for point in results.points:
            run = point.first
            run.predicted = (run.targets + (rng.random(300) < 0.4)) % 10
            point._estimates.clear()
        selection = ModelSelection(results.points)
        won.append(selection.winner.class_accuracy.value)
        allowed.append(selection.stated(selection.winner.class_accuracy).value)
    assert np.mean(won) > 62.5
    assert np.mean(allowed) < 61.5


def test_a_clear_winner_keeps_its_figure(on_folds):
    def error(counts, spec):
        return np.full(len(counts), 0.1 if spec.training.lr == 0.3 else 0.5)

    results = made_up(on_folds({"a": RIVALS}, [30] * 10), error, by_spec=True)
    assert stated(results) == pytest.approx(results.points[2].class_accuracy.value)


def test_one_fold_is_not_flattered_by_the_rare_classes_that_it_lacks(on_folds):
    def error(counts, spec):
        return np.where(counts < 5, 1.0, 0.05 if spec.training.lr == 0.2 else 0.5)

    experiments = {"all": {}, "one": {"tested_folds": 1, "training": {"lr": 0.2}}}
    results = made_up(on_folds(experiments, [60] * 30 + [2] * 30), error, by_spec=True)
    assert results.featured.point.experiment == "one"
    assert results.featured.class_accuracy.value > stated(results) + 5
