"""Intervals and verdicts: against a hand-worked table, and in seeded simulations."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import ndtri

from orchestrator.analysis.statistics.intervals import HeldOutGroups
from orchestrator.report.formatting import format_difference, format_estimate
from tests.support import table_of

pytestmark = pytest.mark.slow


def held_out(group_sizes):
    table = table_of({"a": {f"g{number:04}": size for number, size in enumerate(group_sizes)}})
    return HeldOutGroups(table, np.ones(len(table), bool))


def estimate(groups, correct_by_seed, **options):
    images = len(correct_by_seed[0])
    return groups.accuracy(np.arange(images), dict(enumerate(correct_by_seed)), np.ones(images), **options)


def simulate_recipe(rng, difficulty, accuracy, seeds, seed_deviation):
    """Half of what decides an image is its own difficulty, the same for every model. The rest is the model's luck."""
    accuracies = (accuracy + seed_deviation * rng.standard_normal((seeds, 1))) / 100
    return (difficulty + rng.standard_normal((seeds, len(difficulty)))) / np.sqrt(2) < ndtri(accuracies)


def share_called_different(groups, images, seeds, seed_deviation, gain=0, rounds=400):
    rng = np.random.default_rng([images, seeds, int(10 * seed_deviation)])
    verdicts = []
    for _ in range(rounds):
        difficulty = rng.standard_normal(images)
        first, second = (
            estimate(groups, simulate_recipe(rng, difficulty, accuracy, seeds, seed_deviation))
            for accuracy in (70, 70 + gain)
        )
        verdicts.append((second - first).differs_from(0))
    return np.mean(verdicts)


def test_a_difference_follows_the_two_way_analysis_of_variance():
    rng = np.random.default_rng(0)
    seeds, groups = 3, 12
    first = rng.random((seeds, groups, 10)) < rng.random((1, groups, 1))
    second = rng.random((seeds, groups, 10)) < rng.random((seeds, 1, 1))
    table = 100 * (first.mean(axis=2) - second.mean(axis=2))
    of_seeds = groups * table.mean(axis=1).var(ddof=1)
    of_groups = seeds * table.mean(axis=0).var(ddof=1)
    residuals = table - table.mean(axis=0) - table.mean(axis=1, keepdims=True) + table.mean()
    of_residuals = np.square(residuals).sum() / (2 * 11)
    total = of_seeds + of_groups - of_residuals
    freedom = total**2 / (of_seeds**2 / 2 + of_groups**2 / 11 + of_residuals**2 / 22)
    expected = stats.t.interval(0.95, freedom, table.mean(), np.sqrt(total / table.size))

    tested = held_out([10] * groups)
    difference = estimate(tested, first.reshape(seeds, -1)) - estimate(tested, second.reshape(seeds, -1))
    assert of_groups > of_residuals
    assert difference.interval == pytest.approx(expected)


@pytest.mark.parametrize("images", [300, 3000])
@pytest.mark.parametrize(("seeds", "most"), [(2, 0.10), (3, 0.075), (5, 0.075)])
def test_equal_recipes_are_seldom_called_different(images, seeds, most):
    groups = held_out([1] * images)
    assert max(share_called_different(groups, images, seeds, deviation) for deviation in (0, 1, 2)) <= most


def test_a_true_gain_of_four_points_is_found_three_times_in_four():
    assert share_called_different(held_out([1] * 3000), 3000, 3, seed_deviation=0.5, gain=4) >= 0.75


def coverage(groups, unequal, rounds=400):
    """Return how often the interval of an accuracy, and that of a difference, hold the truth. Groups differ much."""
    rng = np.random.default_rng(groups)
    shares = rng.lognormal(size=groups) if unequal else np.ones(groups)
    sizes = np.ceil(600 * shares / shares.sum()).astype(int)
    tested = held_out(sizes)
    covered = []
    for _ in range(rounds):
        difficulty = 0.6 * np.repeat(rng.standard_normal(groups), sizes) + 0.8 * rng.standard_normal(
            sizes.sum()
        )
        first, second = (estimate(tested, simulate_recipe(rng, difficulty, 70, 3, 1)) for _ in range(2))
        covered.append((not first.excludes(70), not (first - second).excludes(0)))
    return np.mean(covered, axis=0)


@pytest.mark.parametrize("unequal", [False, True])
@pytest.mark.parametrize("groups", [5, 15, 50])
def test_intervals_hold_the_truth_with_few_groups(groups, unequal):
    assert coverage(groups, unequal).min() >= 0.92


def test_intervals_are_by_group_and_by_seed():
    right = np.arange(400) < 200
    images = held_out([1] * 400)
    assert estimate(images, [right]).interval == pytest.approx((45.1, 54.9), abs=0.5)
    assert np.ptp(estimate(held_out([20] * 20), [right]).interval) > 40
    assert np.ptp(estimate(images, [np.arange(400) < count for count in (100, 200, 300)]).interval) > 30


def test_one_seed_gives_a_paired_figure_and_no_verdict_unless_nothing_depends_on_it():
    images = held_out([1] * 400)

    def difference(**options):
        return estimate(images, [np.arange(400) < 208], **options) - estimate(
            images, [np.arange(400) < 200], **options
        )

    assert format_difference(difference()) == "+2.0 (+0.6 to +3.4) ‡"
    assert not difference().differs_from(0)
    assert format_difference(difference(depends_on_seed=False)) == "+2.0 (+0.6 to +3.4) *"


def test_seeds_that_tie_by_chance_still_leave_an_interval():
    images = held_out([1] * 100)
    first_tenth, last_tenth = np.arange(100) < 10, np.arange(100) >= 90
    always_right = estimate(images, [np.ones(100, bool)] * 2)
    difference = estimate(images, [~first_tenth, ~last_tenth]) - always_right
    # 20 of the 100 images differ between the two seeds, so MS_residual is 20 · 100² / 2 / 99.
    margin = stats.t.ppf(0.975, 99) * np.sqrt(20 * 100**2 / 2 / 99 / 200)
    assert difference.interval == pytest.approx((-10 - margin, -10 + margin))


def test_little_evidence_never_looks_certain():
    assert estimate(held_out([1] * 15), [np.ones(15, bool)]).interval == pytest.approx((78.2, 100), abs=0.1)
    one_site = estimate(held_out([90]), [np.arange(90) < 60])
    assert format_estimate(one_site) == "66.7 (29.5 to 92.7 §)"
    one_burst = estimate(
        HeldOutGroups(table_of({"a": {"g": 90}}).assign(burst="b"), np.ones(90, bool)), [np.arange(90) < 60]
    )
    assert format_estimate(one_burst) == "66.7 ¶"
