"""Where the rungs lie, and who passes them."""

import numpy as np
import pytest

from benchmarks.search import replay
from search_spaces.config.training import Training
from search_spaces.halving import Curve, Rung, Standing, first_rung, rungs_of, standings

RUNGS = [Rung(2, 2), Rung(4, 1)]


def curve(*accuracies, has_ended=False):
    return Curve([(accuracy, 0.0) for accuracy in accuracies], has_ended)


def test_rungs_double_the_epochs_and_halve_the_survivors():
    assert rungs_of(12, 2, 150) == [(2, 8), (4, 4), (8, 2)]
    assert rungs_of(12, 2, 8) == [(2, 5), (4, 2)]
    assert rungs_of(8, 3, 8) == [(3, 3), (6, 2)]
    assert rungs_of(5, 2, 150) == [(4, 2)]
    assert rungs_of(2, 2, 150) == []


@pytest.mark.parametrize(
    ("keys", "epoch"),
    [
        ({"max_epochs": 200, "patience": None}, 16),
        ({"max_epochs": 200, "patience": 10}, 2),
        ({"max_epochs": 20, "warmup": "gradual", "warmup_epochs": 5}, 6),
    ],
)
def test_the_first_rung_suits_the_length_that_a_trial_will_have(keys, epoch):
    assert first_rung(Training(**keys), updates_per_epoch=1000) == epoch


def test_a_rung_waits_for_all_and_goes_by_the_epochs_up_to_it():
    late_bloomer, slow = curve(10, 20, 99, 99), curve(30)
    assert standings([late_bloomer, slow, curve(40, 50)], RUNGS) == [Standing(2)] * 3
    assert standings([late_bloomer, curve(30, 25), curve(40, 50)], RUNGS) == [
        (2, True),
        (4, False),
        (4, False),
    ]


def test_one_that_has_ended_or_failed_holds_up_no_rung():
    found = standings([curve(60, has_ended=True), None, curve(1, 2), curve(3, 4, 5, 70)], RUNGS)
    assert found == [(4, True), (None, False), (2, True), (None, False)]


def test_a_tie_is_not_broken_by_the_order_of_the_candidates():
    assert standings([curve(5, 5)] * 3, RUNGS) == [Standing(4)] * 3


def test_the_replay_loses_nothing_on_curves_that_never_cross():
    task = np.arange(12)[:, None] + np.linspace(0, 1, 25)
    assert replay([task], 12) == {"saving": 12 * 25 / (4 * 2 + 4 * 4 + 2 * 8 + 2 * 25), "points_lost": 0}
