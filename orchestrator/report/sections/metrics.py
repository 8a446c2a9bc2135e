"""The metrics besides accuracy, and the further test sets."""

from collections.abc import Iterator, Sequence

import pandas as pd

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.report.blocks import Block, TableBlock
from orchestrator.report.formatting import (
    format_difference,
    format_interval,
    format_spread,
    metric_digits,
    metric_heading,
    with_marks,
    without_empty_columns,
)
from search_spaces.metrics import SCORE_METRICS
from search_spaces.wording import counted

SPREAD = "mean ± sample standard deviation over n seeds"


def other_metrics(results: StudyResults) -> Iterator[Block]:
    """Show each point's F1, calibration and the user's own metrics, if the study has asked for any."""
    study = results.study
    if results.points and (study.metrics or study.select_by in SCORE_METRICS):
        rows = [
            {"Cell": with_marks(point.name, point.marks), "n": len(point.runs), **_metrics_of(point)}
            for point in results.points
        ]
        caption = (
            f"On the test images: {SPREAD}. ECE and NLL are of the uncalibrated softmax. `longtail table --metrics` "
            "gives paired differences."
        )
        yield TableBlock("metrics", "Other metrics", caption, pd.DataFrame(rows))


def _metrics_of(point: SeedAggregate) -> dict[str, str]:
    names = [*SCORE_METRICS, *(metric.name for metric in point.first.trial.spec.measuring.own)]
    return {
        metric_heading(name): format_spread(point.spread(name), metric_digits(name), marked=False)
        for name in names
    }


def further_tests(results: StudyResults) -> Iterator[Block]:
    """Compare the points on each further test set."""
    for number, test_set in enumerate(results.plan.test_sets, start=1):
        points = results.points_on(test_set)
        if not points:
            continue
        caption = (
            f"Class-averaged accuracy in percent: {SPREAD}. Δ is the paired difference from the first row with the "
            f"same classes. Of its {counted(len(test_set.listed), 'image')}, each row leaves out "
            f"those of classes that it lacks, and {test_set.is_copy.sum():,} that train or validate in this study."
        )
        table = without_empty_columns(pd.DataFrame([_row(point, points) for point in points]))
        yield TableBlock(f"test-set-{number}", f"Test set {test_set.name}", caption, table)


def _row(point: SeedAggregate, points: Sequence[SeedAggregate]) -> dict[str, object]:
    first = next(other for other in points if other.first.classes == point.first.classes)
    return {
        "Cell": point.name,
        "Images": len(point.first.targets),
        "n": len(point.runs),
        "Accuracy": format_spread(point.spread("class_accuracy")),
        "Interval": format_interval(point.class_accuracy),
        "Δ": "" if point is first else format_difference(point.class_accuracy - first.class_accuracy),
        **_metrics_of(point),
    }
