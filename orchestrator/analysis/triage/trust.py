"""What to trust: each class's recall and precision, with intervals and a verdict."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.analysis.statistics.intervals import Estimate, HeldOutGroups, clopper_pearson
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
    "recall_verdict",
    "precision_verdict",
    "images_to_settle",
]
TRIAGE_COLUMNS = ["accept_from", "accept_basis", "accepted_share"]
MOST_IMAGES_TO_SETTLE = 10_000
CLASS_COLUMNS = ["label", "train_images", *JUDGEMENT_COLUMNS]
# These keep their places, for programs that go by position.
RELEASED_COLUMNS = [*CLASS_COLUMNS[: CLASS_COLUMNS.index("verdict") + 1], "experiment", "trial"]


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
        return _exact_share(int(hits.sum()), int((~hits).sum()))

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


def _exact_share(hits: int, misses: int) -> Share:
    return Share(100 * (hits / (hits + misses)), *clopper_pearson(hits, misses))


def verdict_on(share: Share, bar: float) -> str:
    """Call a share reliable if its interval lies above the bar, and unreliable if it lies below."""
    if share.low >= bar:
        return RELIABLE
    return UNRELIABLE if share.high < bar else UNDECIDED


def joint_verdict(recall_verdict: str, precision_verdict: str) -> str:
    """Call a class reliable if both are, and unreliable if one is."""
    if UNRELIABLE in (recall_verdict, precision_verdict):
        return UNRELIABLE
    return RELIABLE if recall_verdict == precision_verdict == RELIABLE else UNDECIDED


def growth_to_settle(values: np.ndarray, lows: np.ndarray, highs: np.ndarray, bar: float) -> np.ndarray:
    """Say by what factor the evidence must grow for each interval to clear the bar, if its share stays as it is."""
    is_above = values >= bar
    # From here on, each share is mirrored if need be, so that it is its lower end that must rise.
    shares = np.where(is_above, values, 100 - values) / 100

    def images_for(lower_end: np.ndarray) -> np.ndarray:
        fewest = np.full(len(shares), 0.01)
        most = np.full(len(shares), 1e7)
        for _ in range(30):
            middle = np.sqrt(fewest * most)
            is_enough = 100 * betaincinv(shares * middle, (1 - shares) * middle + 1, 0.025) >= lower_end
            most = np.where(is_enough, middle, most)
            fewest = np.where(is_enough, fewest, middle)
        return most

    factors = images_for(np.where(is_above, bar, 100 - bar)) / images_for(
        np.where(is_above, lows, 100 - highs)
    )
    return np.where(np.isnan(values), np.nan, factors)


def _images_to_settle(table: pd.DataFrame, trust: Trust) -> pd.Series:
    """Count the further test images that would settle a class's open verdicts. An untested one counts as perfect."""
    bars = {"recall": as_percent(trust.recall), "precision": as_percent(trust.precision)}
    needs = []
    for name, bar in bars.items():
        values, lows, highs = table[[name, f"{name}_low", f"{name}_high"]].to_numpy(float).T
        more = np.ceil((growth_to_settle(values, lows, highs, bar) - 1) * table["test_images"] - 1e-3).clip(
            lower=1
        )
        needs.append(more.where(table[f"{name}_verdict"] == UNDECIDED))
    if_perfect = np.ceil(np.log(0.025) / np.log(min(max(bars.values()) / 100, 0.9999)))
    needed = pd.concat(needs, axis=1).max(axis=1).mask(table["test_images"] == 0, if_perfect)
    return needed.clip(upper=MOST_IMAGES_TO_SETTLE).astype("Int64")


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
        verdicts = (
            verdict_on(recall, as_percent(trust.recall)),
            verdict_on(precision, as_percent(trust.precision)),
        )
        rows.append(
            (test_images[index], test_groups[index], *recall, *precision, joint_verdict(*verdicts), *verdicts)
        )
    table = pd.DataFrame(rows, columns=JUDGEMENT_COLUMNS[:-1])
    return table.assign(images_to_settle=_images_to_settle(table, trust))


def classes_table(results: StudyResults) -> pd.DataFrame:
    """Make `classes.csv`, for the featured point's best seed on validation: the model that `export` would give."""
    columns = [
        *RELEASED_COLUMNS,
        *(name for name in CLASS_COLUMNS if name not in RELEASED_COLUMNS),
        *TRIAGE_COLUMNS,
    ]
    if not results.featured:
        return pd.DataFrame(columns=columns)
    run = results.featured.best_run
    frequencies = results.collection.index.classes["images"][run.classes].to_numpy()
    groups = results.groups.group_of_row[run.test_rows]
    table = judge_classes(run.targets, run.predicted, groups, frequencies, results.study.trust)
    table = table.assign(
        label=run.classes, train_images=run.train_counts, experiment=run.cell.experiment, trial=run.trial.id
    )
    if triage := results.triage(run):
        table = table.assign(
            accept_from=np.array(triage.fitted.thresholds.accept_from, float),
            accept_basis=triage.fitted.bases,
            accepted_share=triage.outcome.accepted_by_class,
        )
    return table.iloc[np.argsort(run.ranks)].reindex(columns=columns)


@dataclass(frozen=True, kw_only=True)
class RankAccuracy:
    """It covers the test images whose class has a name at this rank. `class_accuracy` averages over the taxa."""

    rank: str
    taxa: int
    test_images: int
    accuracy: Estimate
    class_accuracy: Estimate


def accuracy_by_rank(
    run: CellResult, taxonomy: Mapping[str, Mapping[str, str]], groups: HeldOutGroups
) -> list[RankAccuracy]:
    """Measure the classes themselves, and then each rank, from the finest up."""
    ranks = dict.fromkeys(rank for names in taxonomy.values() for rank in names)
    names_at = {rank: [taxonomy.get(label, {}).get(rank, "") for label in run.classes] for rank in ranks}
    measured = [_measure(run, rank, np.array(names), groups) for rank, names in names_at.items()]
    higher = sorted(filter(None, measured), key=lambda rank: -rank.taxa)
    own = _measure(run, "label", np.array(run.classes), groups)
    return [own, *higher] if own and higher else []


def _measure(run: CellResult, rank: str, names: np.ndarray, groups: HeldOutGroups) -> RankAccuracy | None:
    true_names = names[run.targets]
    is_named = true_names != ""
    taxa, taxon_of_image, sizes = np.unique(true_names[is_named], return_inverse=True, return_counts=True)
    if len(taxa) < 2:
        return None
    correct = {run.cell.seed: (names[run.predicted] == true_names)[is_named]}
    rows = run.test_rows[is_named]
    return RankAccuracy(
        rank=rank,
        taxa=len(taxa),
        test_images=len(rows),
        accuracy=groups.accuracy(rows, correct, np.ones(len(rows))),
        class_accuracy=groups.accuracy(rows, correct, 1 / sizes[taxon_of_image]),
    )
