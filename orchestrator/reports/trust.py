"""What to trust: each class's recall and precision, with intervals and a verdict."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from orchestrator.reports.blocks import Block, Missing, Table, Text
from orchestrator.reports.findings import Findings
from search_spaces.config.study import Trust, as_percent

DRAWS = 4000
MOST_PAIRS = 15
VERDICTS = ("reliable", "unreliable", "too little evidence")
COLUMNS = ["label", "train_images", "test_images", "test_groups", "recall", "recall_low", "recall_high"]
COLUMNS += ["precision", "precision_low", "precision_high", "verdict"]


def share_interval(
    groups: np.ndarray,
    hits: np.ndarray,
    weights: np.ndarray,
    unseen: tuple[float, float],
) -> tuple[float, float, float]:
    """Return the weighted share of hits in percent, with its 95% interval.

    Whole groups are redrawn with exponential weights. One more group, of misses for the lower end and of hits
    for the upper, with the weights in `unseen`, allows for what the test set did not happen to hold. With one
    image a group and equal weights, that is Clopper and Pearson's interval, and needs no draws.
    """
    if not len(groups):
        return np.nan, np.nan, np.nan
    codes, rng = np.unique(groups, return_inverse=True)[1], np.random.default_rng(0)
    if codes.max() + 1 == len(groups) and np.allclose([*weights, *unseen], weights[0], atol=0):
        right, wrong = hits.sum(), (~hits).sum()
        low = betaincinv(right, wrong + 1, 0.025) if right else 0.0
        high = betaincinv(right + 1, wrong, 0.975) if wrong else 1.0
        return 100 * hits.mean(), 100 * low, 100 * high
    sums = np.array([np.bincount(codes, weights * hits), np.bincount(codes, weights)])
    kinds, repeats = np.unique(sums, axis=1, return_counts=True)  # like groups add up to one gamma draw
    good, total = kinds @ rng.gamma(repeats[:, None], size=(len(repeats), DRAWS))
    miss, hit = np.outer(unseen, rng.exponential(size=DRAWS))
    low, high = np.percentile(good / (total + miss), 2.5), np.percentile((good + hit) / (total + hit), 97.5)
    return 100 * sums[0].sum() / sums[1].sum(), 100 * low, 100 * high


def class_table(
    targets: np.ndarray, predicted: np.ndarray, groups: np.ndarray, frequencies: np.ndarray, trust: Trust
) -> pd.DataFrame:
    """Judge each class. Precision weighs test images so that classes are as common as `frequencies` says."""
    tests = np.bincount(targets, minlength=len(frequencies))
    weights = frequencies / np.maximum(tests, 1)
    distinct = np.bincount(np.unique(np.stack([targets, groups]), axis=1)[0], minlength=len(frequencies))
    per_group = np.where(tests > 0, frequencies / np.maximum(distinct, 1), 0)
    rows = []
    for index, count in enumerate(tests):
        own, called = targets == index, predicted == index
        size = count / max(1, distinct[index])
        recall = share_interval(groups[own], called[own], np.ones(count), (size, size))
        # A false alarm that the test set missed would most likely come from a common class.
        others = np.delete(np.stack([per_group, frequencies * (tests > 0)]), index, axis=1)
        unseen = others[0] @ others[1] / max(others[1].sum(), 1e-9), per_group[index]
        called &= count > 0
        precision = share_interval(groups[called], own[called], weights[targets[called]], unseen)
        pairs = [(recall, as_percent(trust.recall)), (precision, as_percent(trust.precision))]
        reliable, unreliable = (
            all(one[1] >= bar for one, bar in pairs),
            any(one[2] < bar for one, bar in pairs),
        )
        rows.append(
            (count, distinct[index], *recall, *precision, VERDICTS[0 if reliable else 1 if unreliable else 2])
        )
    return pd.DataFrame(rows, columns=COLUMNS[2:])


def classes_table(findings: Findings) -> pd.DataFrame:
    """Make `classes.csv`, for the featured point's best seed on validation: the model that `export` would give."""
    if not findings.featured:
        return pd.DataFrame(columns=[*COLUMNS, "experiment", "trial"])
    run, plan = findings.featured.best_run, findings.plan
    frequencies = plan.pool.classes["images"][run.classes].to_numpy()
    table = class_table(
        run.targets, run.predicted, findings.bootstrap.groups[run.rows], frequencies, plan.study.trust
    )
    table = table.assign(
        label=run.classes, train_images=run.counts, experiment=run.cell.point.experiment, trial=run.folder.id
    )
    return table.iloc[np.argsort(run.ranks)][[*COLUMNS, "experiment", "trial"]]


def trust_blocks(findings: Findings, table: pd.DataFrame) -> Iterator[Block]:
    """Sum up the verdicts, and list the classes and the most confused pairs."""
    if not findings.featured:
        yield Missing("Classes", "any finished cell")
        return
    run, trust, verdicts = findings.featured.best_run, findings.plan.study.trust, Counter(table["verdict"])
    summary = (
        f"Of {len(table):,} classes, {verdicts[VERDICTS[0]]:,} are reliable, {verdicts[VERDICTS[1]]:,} "
        "are unreliable, and "
        f"{verdicts[VERDICTS[2]]:,} have too little evidence, against {as_percent(trust.recall):g}% recall and "
        f"{as_percent(trust.precision):g}% precision. The model is {run.cell} (trial {run.folder.id}): "
        "of those with the most "
        "classes and images, the best on validation."
    )
    yield Text("Verdicts", [summary])
    caption = (
        "Reliable: both 95% intervals lie above their bars. Unreliable: one lies below. Precision is at the "
        "collection's own class frequencies. Click a heading to sort."
    )
    yield Table(
        "classes",
        "Classes",
        caption,
        table[COLUMNS].rename(columns=lambda name: name.replace("_", " ").capitalize()),
    )
    wrong = run.predicted != run.targets
    tests, pairs = (
        np.bincount(run.targets),
        Counter(zip(run.targets[wrong], run.predicted[wrong], strict=True)),
    )
    rows = [
        (run.classes[true], run.classes[taken], count, 100 * count / tests[true])
        for (true, taken), count in pairs.most_common(MOST_PAIRS)
    ]
    if rows:
        frame = pd.DataFrame(rows, columns=["Class", "Taken for", "Test images", "Share of the class (%)"])
        yield Table("confused-pairs", "Most confused pairs", "", frame)
