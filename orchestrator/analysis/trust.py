"""What to trust: each class's recall and precision, with intervals and a verdict."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from orchestrator.analysis.cell_results import CellResult
from orchestrator.analysis.study_results import StudyResults
from search_spaces.config.study import Trust, as_percent

DRAWS = 4000
RELIABLE = "reliable"
UNRELIABLE = "unreliable"
UNDECIDED = "too little evidence"
JUDGEMENT_COLUMNS = [
    "test_images",
    "test_groups",
    "recall",
    "recall_low",
    "recall_high",
    "precision",
    "precision_low",
    "precision_high",
    "verdict",
]
CLASS_COLUMNS = ["label", "train_images", *JUDGEMENT_COLUMNS]


class Share(NamedTuple):
    """A share in percent, with the ends of its 95% interval."""

    value: float
    low: float
    high: float


def share_with_interval(
    groups: np.ndarray, hits: np.ndarray, weights: np.ndarray, unseen_miss: float, unseen_hit: float
) -> Share:
    """Return the weighted share of hits.

    Whole groups are redrawn with exponential weights. One more group allows for what the test set did not happen
    to hold: of misses for the lower end, and of hits for the upper, with the weights given. With one image a
    group and equal weights, that is Clopper and Pearson's interval, and needs no draws.
    """
    if not len(groups):
        return Share(np.nan, np.nan, np.nan)
    names, codes = np.unique(groups, return_inverse=True)
    has_equal_weights = np.allclose([*weights, unseen_miss, unseen_hit], weights[0], atol=0)
    if len(names) == len(groups) and has_equal_weights:
        return _clopper_pearson(int(hits.sum()), int((~hits).sum()))

    hit_weights = np.bincount(codes, weights * hits)
    total_weights = np.bincount(codes, weights)
    # The exponential weights of like groups add up to one gamma draw.
    kinds, repeats = np.unique([hit_weights, total_weights], axis=1, return_counts=True)
    rng = np.random.default_rng(0)
    drawn_hits, drawn_total = kinds @ rng.gamma(repeats[:, None], size=(len(repeats), DRAWS))
    extra_misses, extra_hits = np.outer([unseen_miss, unseen_hit], rng.exponential(size=DRAWS))
    low = np.percentile(drawn_hits / (drawn_total + extra_misses), 2.5)
    high = np.percentile((drawn_hits + extra_hits) / (drawn_total + extra_hits), 97.5)
    return Share(100 * hit_weights.sum() / total_weights.sum(), 100 * low, 100 * high)


def _clopper_pearson(hits: int, misses: int) -> Share:
    low = betaincinv(hits, misses + 1, 0.025) if hits else 0.0
    high = betaincinv(hits + 1, misses, 0.975) if misses else 1.0
    return Share(100 * (hits / (hits + misses)), 100 * low, 100 * high)


def verdict(recall: Share, precision: Share, trust: Trust) -> str:
    """Call a class reliable if both intervals lie above their bars, and unreliable if one lies below."""
    least_recall = as_percent(trust.recall)
    least_precision = as_percent(trust.precision)
    if recall.low >= least_recall and precision.low >= least_precision:
        return RELIABLE
    if recall.high < least_recall or precision.high < least_precision:
        return UNRELIABLE
    return UNDECIDED


def judge_classes(
    targets: np.ndarray, predicted: np.ndarray, groups: np.ndarray, frequencies: np.ndarray, trust: Trust
) -> pd.DataFrame:
    """Judge each class. Precision weighs test images so that classes are as common as `frequencies` says."""
    classes = len(frequencies)
    test_images = np.bincount(targets, minlength=classes)
    class_of_each_group, _ = np.unique(np.stack([targets, groups]), axis=1)
    test_groups = np.bincount(class_of_each_group, minlength=classes)
    tested_frequencies = np.where(test_images > 0, frequencies, 0)
    image_weights = frequencies / np.maximum(test_images, 1)
    group_weights = tested_frequencies / np.maximum(test_groups, 1)
    rows = []
    for index in range(classes):
        is_own = targets == index
        is_predicted = (predicted == index) & (test_images[index] > 0)
        group_size = test_images[index] / max(1, test_groups[index])
        recall = share_with_interval(
            groups[is_own], is_predicted[is_own], np.ones(test_images[index]), group_size, group_size
        )
        # A false alarm that the test set missed would most likely come from a common class.
        other_frequencies = np.delete(tested_frequencies, index)
        false_alarm_weight = (
            np.delete(group_weights, index) @ other_frequencies / max(other_frequencies.sum(), 1e-9)
        )
        precision = share_with_interval(
            groups[is_predicted],
            is_own[is_predicted],
            image_weights[targets[is_predicted]],
            unseen_miss=false_alarm_weight,
            unseen_hit=group_weights[index],
        )
        rows.append(
            (test_images[index], test_groups[index], *recall, *precision, verdict(recall, precision, trust))
        )
    return pd.DataFrame(rows, columns=JUDGEMENT_COLUMNS)


def classes_table(results: StudyResults) -> pd.DataFrame:
    """Make `classes.csv`, for the featured point's best seed on validation: the model that `export` would give."""
    columns = [*CLASS_COLUMNS, "experiment", "trial"]
    if not results.featured:
        return pd.DataFrame(columns=columns)
    run = results.featured.best_run
    frequencies = results.collection.index.classes["images"][run.classes].to_numpy()
    groups = results.groups.group_of_row[run.test_rows]
    table = judge_classes(run.targets, run.predicted, groups, frequencies, results.study.trust)
    table = table.assign(
        label=run.classes, train_images=run.train_counts, experiment=run.cell.experiment, trial=run.trial.id
    )
    return table.iloc[np.argsort(run.ranks)][columns]


class Confusion(NamedTuple):
    """How often one class was taken for another."""

    label: str
    taken_for: str
    images: int
    percent_of_class: float


def most_confused_pairs(run: CellResult, most: int) -> list[Confusion]:
    """List the commonest mistakes."""
    is_wrong = run.predicted != run.targets
    test_images = np.bincount(run.targets)
    mistakes = Counter(zip(run.targets[is_wrong], run.predicted[is_wrong], strict=True))
    return [
        Confusion(run.classes[target], run.classes[predicted], count, 100 * count / test_images[target])
        for (target, predicted), count in mistakes.most_common(most)
    ]
