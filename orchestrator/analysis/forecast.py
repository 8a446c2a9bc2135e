"""What more images would bring, from the study's own error curve, and the tests that this curve must pass."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import numpy as np
import pandas as pd

from orchestrator.analysis.aggregates import SeedAggregate
from orchestrator.analysis.intervals import Estimate
from orchestrator.analysis.laws import ErrorLaw
from orchestrator.analysis.recipes import RecipeGroup
from orchestrator.analysis.study_results import StudyResults

FEWEST_SIZES = 3
ALLOWED_MISS = 3.0  # in points of accuracy
FURTHEST_FACTOR = 10  # nothing is forecast beyond this many times the largest cell
COLLECT_COLUMNS = ["label", "have", "add", "expected_gain", "expected_gain_low", "expected_gain_high"]


@dataclass(frozen=True, kw_only=True)
class CurveCheck:
    """What the curve predicts for a cell that it was not fitted to, and what was measured there."""

    point: SeedAggregate
    predicted: Estimate
    measured: Estimate

    @property
    def overshoot(self) -> Estimate:
        return self.predicted - self.measured


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """A fitted learning curve, with its checks."""

    recipe: RecipeGroup
    classes: int
    curve: Mapping[int, SeedAggregate]
    law: ErrorLaw
    back_test: CurveCheck  # of a fit without the largest cell, on that cell
    larger_cell_check: CurveCheck | None = None

    @property
    def withheld_because(self) -> Literal["back_test", "no_fall", "larger_cell"] | None:
        """The test that it fails, if it must not be used."""
        if abs(self.back_test.overshoot.value) > ALLOWED_MISS:
            return "back_test"
        if not self.law.slope.interval[1] < 0:
            return "no_fall"
        check = self.larger_cell_check
        if check and check.overshoot.value > ALLOWED_MISS and check.overshoot.differs_from(0):
            return "larger_cell"
        return None

    @property
    def furthest_images(self) -> int:
        return FURTHEST_FACTOR * max(self.curve)

    def accuracy(self, images: np.ndarray | float) -> Estimate:
        """Predict the class-averaged accuracy of classes with these training images."""
        return 100 - self.law.error(images, chance_error=100 - 100 / self.classes)

    def gain(self, have: np.ndarray | float, add: np.ndarray | float) -> Estimate:
        return self.accuracy(have + add) - self.accuracy(have)


def fit_forecast(results: StudyResults) -> Forecast | None:
    """Fit the uniform cells with the most classes, among the learning curves that have enough sizes."""
    choices = [
        (recipe, classes)
        for recipe in results.recipes
        for classes, curve in recipe.learning_curves.items()
        if len(curve) >= FEWEST_SIZES
    ]
    if not choices:
        return None

    def merit(recipe: RecipeGroup, classes: int) -> tuple[int, int]:
        return classes, len(recipe.learning_curves[classes])

    recipe, classes = max(choices, key=lambda choice: merit(*choice))
    curve = recipe.learning_curves[classes]
    forecast = Forecast(
        recipe=recipe, classes=classes, curve=curve, law=ErrorLaw.fit(curve), back_test=_back_test(curve)
    )
    if forecast.withheld_because:
        return forecast
    return replace(forecast, larger_cell_check=_check_on_larger_cell(forecast, results))


def _back_test(curve: Mapping[int, SeedAggregate]) -> CurveCheck:
    largest = max(curve)
    smaller = {images: point for images, point in curve.items() if images < largest}
    predicted = 100 - ErrorLaw.fit(smaller).error(largest)
    return CurveCheck(point=curve[largest], predicted=predicted, measured=curve[largest].accuracy)


def _check_on_larger_cell(forecast: Forecast, results: StudyResults) -> CurveCheck | None:
    """Test the curve on the best-fed cell that it was not fitted to, such as the whole collection's."""
    largest = max(forecast.curve)
    reference = forecast.curve[largest]
    may_differ = ("dataset", "training.sampling", "remedy")
    larger = [
        point
        for point in results.points
        if point.subset.labels == reference.subset.labels
        and min(point.subset.counts) > largest
        and point.settings_without(*may_differ) == reference.settings_without(*may_differ)
    ]
    point = max(larger, key=lambda point: (point.subset.train_images, point.val_accuracy), default=None)
    measured = point.estimate("class_accuracy") if point else None
    if not (point and measured):
        return None
    return CurveCheck(
        point=point, predicted=forecast.accuracy(np.array(point.subset.counts)), measured=measured
    )


def give_to_rarest(have: np.ndarray, budget: int) -> np.ndarray:
    """Give each next image to the class with the fewest. Under one falling curve, nothing gains more."""

    def to_reach(level: int) -> np.ndarray:
        return np.maximum(level - have, 0)

    levels = range(int(have.min()), int(have.min()) + budget + 1)
    affordable_levels = bisect.bisect_right(levels, budget, key=lambda level: to_reach(level).sum())
    add = to_reach(levels[affordable_levels - 1])
    left_over = budget - add.sum()
    add[np.argsort(have, kind="stable")[:left_over]] += 1
    return add


def give_evenly(receives: np.ndarray, budget: int) -> np.ndarray:
    """Divide a budget evenly among the classes that are marked."""
    add = np.zeros(len(receives), dtype=int)
    add[receives] = give_to_rarest(add[receives], budget)
    return add


def collecting_budget(results: StudyResults) -> int:
    """Return `collect.budget`, or a quarter of the training images."""
    training_images = int(results.collection.index.classes["train"].sum())
    return results.study.collect.budget or max(1, training_images // 4)


@dataclass(frozen=True, kw_only=True)
class CollectingOptions:
    """The gain in class accuracy from four ways to spend the budget."""

    head_classes: int
    tail_classes: int
    rarest_first: Estimate
    tail_evenly: Estimate
    all_evenly: Estimate
    head_evenly: Estimate


def compare_collecting_options(results: StudyResults, forecast: Forecast) -> CollectingOptions:
    """Take as the head the largest that any cell has, or else a tenth of the classes."""
    have = results.collection.index.classes["train"].to_numpy()
    budget = collecting_budget(results)
    heads = [point.subset.head_classes for point in results.points]
    head_classes = max((head for head in heads if head and head < len(have)), default=max(1, len(have) // 10))
    is_head = np.arange(len(have)) < head_classes
    every_class = np.ones(len(have), dtype=bool)
    return CollectingOptions(
        head_classes=head_classes,
        tail_classes=len(have) - head_classes,
        rarest_first=forecast.gain(have, give_to_rarest(have, budget)),
        tail_evenly=forecast.gain(have, give_evenly(~is_head, budget)),
        all_evenly=forecast.gain(have, give_evenly(every_class, budget)),
        head_evenly=forecast.gain(have, give_evenly(is_head, budget)),
    )


def collect_table(results: StudyResults, forecast: Forecast | None) -> pd.DataFrame:
    """Make `collect.csv`. A gain is in points of that class's accuracy. It is empty if the forecast is withheld."""
    if not forecast or forecast.withheld_because:
        return pd.DataFrame(columns=COLLECT_COLUMNS)
    have = results.collection.index.classes["train"]
    additions = give_to_rarest(have.to_numpy(), collecting_budget(results))
    gain_of = cache(forecast.gain)  # many classes have the same counts
    rows = []
    for label, count, add in zip(have.index, have.tolist(), additions.tolist(), strict=True):
        if add:
            gain = gain_of(count, add)
            rows.append((label, count, add, gain.value, *gain.interval))
    return pd.DataFrame(rows, columns=COLLECT_COLUMNS).sort_values(
        ["expected_gain", "label"], ascending=[False, True]
    )
