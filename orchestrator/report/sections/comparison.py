"""What a study's report opens with: all its points in one table and one plot, by what varied."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import pandas as pd

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.differences import as_settings, differences
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.report.blocks import Block, FigureBlock, TableBlock
from orchestrator.report.formatting import (
    METRIC_NAMES,
    SELF_EVIDENT,
    dataset_name,
    format_difference,
    format_interval,
    format_spread,
    metric_heading,
    without_empty_columns,
)
from orchestrator.report.plots.comparisons import plot_comparison
from search_spaces.config.keys import declared_keys, flatten, last_part, within, without_sections
from search_spaces.config.settings import Dataset
from search_spaces.methods import ignored_sections
from search_spaces.trials import dotted_settings

MOST_PLOTTED = 40
DATASET_KEYS = [key.name for key in declared_keys(Dataset, "dataset.")]
# Keys whose last part says too little
VAGUE_NAMES = ("name", "kind", "use", "epochs")
SHOT_COLUMNS = {"Many": "many_shot_accuracy", "Medium": "medium_shot_accuracy", "Few": "few_shot_accuracy"}


def comparison(results: StudyResults) -> Iterator[Block]:
    """Group the points by their dataset, whatever their experiments, and compare each with the first of its group."""
    by_dataset: dict[str, dict[object, SeedAggregate]] = defaultdict(dict)
    for point in results.points:
        same_work = (
            point.first.trial.id,
            point.settings.remedy,
            point.settings.variant,
            len(point.first.folds),
        )
        by_dataset[dataset_name(point)].setdefault(same_work, point)
    groups = {name: list(points.values()) for name, points in by_dataset.items()}
    points = [point for group in groups.values() for point in group]
    if len(points) < 2:
        return
    keys = _varied_keys(points)
    metric = "accuracy" if all(point.first.has_balanced_test for point in points) else "class_accuracy"
    rows = [_row(name, point, group[0], keys) for name, group in groups.items() for point in group]
    table = without_empty_columns(pd.DataFrame(rows).fillna(""))
    if sum(column in table for column in SHOT_COLUMNS) < 2:
        table = table.drop(columns=list(SHOT_COLUMNS), errors="ignore")
    table = table.rename(columns={"Accuracy": metric_heading(metric)})
    many, few = results.study.report.shots
    caption = (
        f"Test {METRIC_NAMES[metric]} in percent: mean ± sample standard deviation over n seeds. Δ is the paired "
        "difference from the first row with the same dataset, which is named by its classes and their training images."
    )
    if "Many" in table or "Few" in table:
        caption += f" Many-shot classes have over {many} training images, and few-shot ones under {few}."
    yield TableBlock(
        "comparison",
        "What varied, and what it scored",
        f"{caption} `longtail table` lays it out your way.",
        table,
    )
    yield _plot(groups, keys, metric)
    yield from _other_differences(groups, keys)


def _other_differences(groups: dict[str, list[SeedAggregate]], keys: dict[str, str]) -> Iterator[Block]:
    rows = [
        (_label(point, group, keys), _label(group[0], group, keys), as_settings(found))
        for group in groups.values()
        for point in group
        if (found := differences(point.first.cell, group[0].first.cell, [*keys, *DATASET_KEYS]))
    ]
    if rows:
        table = pd.DataFrame(rows, columns=["Row", "Compared with", "Has"]).drop_duplicates()
        caption = (
            "The settings that the table above has no column for: a variant's, and a backbone's defaults."
        )
        yield TableBlock("other-differences", "What else differs", caption, table)


def _own_values(point: SeedAggregate) -> dict[str, str]:
    """Give the settings that apply to a point, without those that its variant's name stands for."""
    cell = point.first.cell
    values = {
        key: cell.shown(key, value)
        for key, value in dotted_settings(point.settings).items()
        if value is not None
    }
    values["method"] = point.method.title
    return {
        key: "" if (key, text) == ("remedy", "none") else text
        for key, text in values.items()
        if key not in point.point.variant_keys and not within(key, "dataset")
    }


def _varied_keys(points: Sequence[SeedAggregate]) -> dict[str, str]:
    """Find the keys that the study sets, and whose values differ, with a heading for each."""
    written = {key for point in points for key in flatten(point.point.written) | point.first.cell.searched}
    written |= {key.removesuffix(".use") for key in written}
    values: dict[str, set[str]] = defaultdict(set)
    for point in points:
        own = _own_values(point)
        ignored = [*ignored_sections(point.method), *point.point.variant_keys]
        for key in without_sections(dict.fromkeys(written), ["dataset", *ignored]):
            values[key].add(own.get(key, ""))
    in_order = dict.fromkeys(key for point in points for key in _own_values(point))
    varied = [key for key in in_order if len(values[key]) > 1]
    short_names = Counter(map(last_part, varied))
    is_clear = {key: short_names[last_part(key)] == 1 and last_part(key) not in VAGUE_NAMES for key in varied}
    return {key: last_part(key) if is_clear[key] else key.removeprefix("training.") for key in varied}


def _row(dataset: str, point: SeedAggregate, first: SeedAggregate, keys: dict[str, str]) -> dict[str, object]:
    values = _own_values(point)
    is_paired = point is not first and point.subset.labels == first.subset.labels
    return {
        "Dataset": dataset,
        **{heading: values.get(key, "") for key, heading in keys.items()},
        "n": len(point.runs),
        "Accuracy": format_spread(point.spread("class_accuracy")),
        "Interval": format_interval(point.class_accuracy),
        "Δ": format_difference(point.class_accuracy - first.class_accuracy) if is_paired else "",
        **{
            column: format_spread(point.spread(metric), marked=False)
            for column, metric in SHOT_COLUMNS.items()
        },
    }


def _plot(groups: dict[str, list[SeedAggregate]], keys: dict[str, str], metric: str) -> FigureBlock:
    shown: dict[str, list[tuple[str, SeedAggregate]]] = {}
    room = MOST_PLOTTED
    for name, group in sorted(groups.items(), key=lambda item: -len(item[1])):
        if room > 0:
            shown[name] = [(_label(point, group, keys), point) for point in group[:room]]
            room -= len(group)
    caption = "Points are means over seeds, and bars are 95% intervals."
    if room < 0 or len(shown) < len(groups):
        caption += f" These are {MOST_PLOTTED} of the table's rows, from the datasets with the most."
    figure = plot_comparison({name: shown[name] for name in groups if name in shown}, METRIC_NAMES[metric])
    return FigureBlock("comparison-plot", "The same, with intervals", caption, figure)


def _label(point: SeedAggregate, group: Sequence[SeedAggregate], keys: dict[str, str]) -> str:
    """Name a point by what tells it from the others on its dataset."""
    own = _own_values(point)
    others = [_own_values(other) for other in group]
    differing = [
        key for key in keys if own.get(key) and any(other.get(key, own[key]) != own[key] for other in others)
    ]
    words = [own[key] if key in SELF_EVIDENT else f"{keys[key]} {own[key]}" for key in differing]
    return ", ".join(words) or point.settings.variant or point.method.title
