"""Which classes the next images should go to: the rare ones, and those that are weaker than their size explains."""

import heapq
from functools import cache

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from orchestrator.analysis.results.forecast import Forecast, collecting_budget
from orchestrator.analysis.results.study_results import StudyResults

COLLECT_COLUMNS = [
    "label",
    "have",
    "add",
    "expected_gain",
    "expected_gain_low",
    "expected_gain_high",
    "recall",
]
# Without a forecast, a class's error is taken to fall as its images to this power.
USUAL_SLOPE = -0.5
# Classes count as unequally hard only if chance would spread their mistakes so widely less often than this.
TOO_UNLIKELY = 0.01
# The usual slope can expect more mistakes of a rare class than it has images.
LEAST_SHARE_RIGHT = 0.25


def relative_errors(
    train_images: np.ndarray, tested: np.ndarray, mistakes: np.ndarray, slope: float
) -> np.ndarray:
    """Estimate each class's error over what is usual at its size. A class with few test images stays near 1."""
    if not mistakes.any():
        return np.ones(len(tested))
    expected = tested * train_images.astype(float) ** slope
    expected *= mistakes.sum() / expected.sum()
    is_tested = expected > 0
    excess = np.square(mistakes - expected)[is_tested]
    # Binomial, since Poisson's would hide a weak class wherever mistakes are common
    by_chance = expected[is_tested] * np.maximum(
        1 - expected[is_tested] / tested[is_tested], LEAST_SHARE_RIGHT
    )
    variance = (excess.sum() - by_chance.sum()) / max(np.square(expected).sum(), 1e-9)
    if variance <= 0:
        return np.ones(len(tested))
    chi_squared = (excess / by_chance).sum()
    if chdtrc(max(is_tested.sum() - 1, 1), chi_squared) > TOO_UNLIKELY:
        return np.ones(len(tested))
    # The posterior mean, for Poisson mistakes at rates that follow a gamma distribution of this variance.
    return (mistakes + 1 / variance) / (expected + 1 / variance)


def gain_of_an_image(have: float, relative_error: float, slope: float = USUAL_SLOPE) -> float:
    """Say by how much one more image would lower a class's error. The report, `fit` and `select` all rank by this."""
    count = max(have, 0.5)
    return float(relative_error * (count**slope - (count + 1) ** slope))


def give_to_neediest(have: np.ndarray, errors: np.ndarray, slope: float, budget: int) -> np.ndarray:
    """Give each next image to the class whose error it would lower most."""
    counts = have.tolist()

    def entry(index: int) -> tuple[float, int]:
        return -gain_of_an_image(counts[index], errors[index], slope), index

    neediest_first = sorted(entry(index) for index in range(len(counts)))
    for _ in range(budget):
        _, index = neediest_first[0]
        counts[index] += 1
        heapq.heapreplace(neediest_first, entry(index))
    return np.array(counts) - have


def unused_images(results: StudyResults) -> pd.Series:
    """Count, for each class of the collection, the training images that the featured model did not train on."""
    assert results.featured
    subset = results.featured.subset
    have = results.collection.index.classes["train"]
    return have - pd.Series(subset.counts, subset.labels).reindex(have.index, fill_value=0)


def collect_table(results: StudyResults, forecast: Forecast | None) -> pd.DataFrame:
    """Make `collect.csv`, the neediest class first. Gains need a forecast, and one that fails its checks empties it.

    It has only classes whose images the model has used up: any other can grow without collecting.
    """
    if not results.featured or (forecast and forecast.doubts_more_images):
        return pd.DataFrame(columns=COLLECT_COLUMNS)
    forecast = forecast if forecast and not forecast.withheld_because else None
    run = results.featured.best_run
    slope = forecast.law.slope.value if forecast else USUAL_SLOPE
    have = results.collection.index.classes["train"]
    tested = np.bincount(run.targets, minlength=len(run.classes))
    mistakes = np.bincount(run.targets, run.predicted != run.targets, len(run.classes))
    errors = pd.Series(relative_errors(run.train_counts, tested, mistakes, slope), run.classes)
    if mistakes.any():  # more images of a class without a mistake could show no gain
        errors[(tested > 0) & (mistakes == 0)] = 0
    errors = errors.reindex(have.index, fill_value=1.0)
    table = pd.DataFrame({"have": have, "recall": pd.Series(run.class_accuracies(), run.classes)}, have.index)
    table["add"] = give_to_neediest(have.to_numpy(), errors.to_numpy(), slope, collecting_budget(results))
    table["need"] = [gain_of_an_image(count, error, slope) for count, error in zip(have, errors, strict=True)]
    is_used_up = (unused_images(results) <= 0) & have.index.isin(run.classes)
    table = table[(table["add"] > 0) & is_used_up].sort_values(
        ["need", "recall"], ascending=[False, True], kind="stable"
    )
    if forecast and len(table):
        gain_of = cache(forecast.gain)  # many classes have the same counts
        gains = [gain_of(count, add) for count, add in zip(table["have"], table["add"], strict=True)]
        points = (
            np.array([(gain.value, *gain.interval) for gain in gains])
            * errors[table.index].to_numpy()[:, None]
        )
        table[COLLECT_COLUMNS[3:6]] = points.clip(max=100 - table[["recall"]].fillna(0).to_numpy())
    return table.reset_index().reindex(columns=COLLECT_COLUMNS)
