"""What more images would bring, from the study's own error curve, and the tests that this curve must pass."""

import bisect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.cell_results import count_that_halves
from orchestrator.analysis.results.power_laws import ErrorLaw
from orchestrator.analysis.results.recipes import RecipeGroup
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.analysis.statistics.intervals import Estimate

FEWEST_SIZES = 3
ALLOWED_MISS = 3.0  # in points of accuracy
# Easy classes improve faster than hard ones. So a slope serves only classes with up to this many times their error.
MOST_ERROR_RATIO = 3.0
FURTHEST_FACTOR = 10  # nothing is forecast beyond this many times the largest cell


@dataclass(frozen=True, kw_only=True)
class CurveCheck:
    """What the curve predicts for a cell that it was not fitted to, and what was measured there."""

    point: SeedAggregate
    predicted: Estimate
    measured: Estimate

    @property
    def overshoot(self) -> Estimate:
        return self.predicted - self.measured

    @property
    def promises_too_much(self) -> bool:
        return self.overshoot.value > ALLOWED_MISS and self.overshoot.excludes(0)


@dataclass(frozen=True, kw_only=True)
class Anchor:
    """The largest cell with all classes, which sets the forecast's level.

    `check` is how far off the curve was before that. `lead` is how much better its common classes do than its rare
    ones, as anchored and as measured: if more images have not helped them, more will not help the others.
    """

    check: CurveCheck
    law: ErrorLaw
    lead: CurveCheck | None

    @property
    def is_much_harder(self) -> bool:
        measured, predicted = 100 - self.check.measured.value, 100 - self.check.predicted.value
        return measured > max(MOST_ERROR_RATIO * predicted, predicted + ALLOWED_MISS)


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """A fitted learning curve, with its checks. `classes` are those of its cells."""

    recipe: RecipeGroup
    classes: int
    collection_classes: int
    curve: Mapping[int, SeedAggregate]
    fitted_law: ErrorLaw
    back_test: CurveCheck  # of a fit without the largest cell, on that cell
    larger_cell_check: CurveCheck | None
    anchor: Anchor | None

    @property
    def withheld_because(
        self,
    ) -> Literal["back_test", "no_fall", "larger_cell", "no_anchor", "no_lead", "easy_classes"] | None:
        """The test that it fails, if it must not be used."""
        if abs(self.back_test.overshoot.value) > ALLOWED_MISS:
            return "back_test"
        if not self.fitted_law.slope.interval[1] < 0:
            return "no_fall"
        if self.larger_cell_check and self.larger_cell_check.promises_too_much:
            return "larger_cell"
        if not self.anchor and self.classes < self.collection_classes:
            return "no_anchor"
        if self.anchor and self.anchor.lead and self.anchor.lead.promises_too_much:
            return "no_lead"
        if self.anchor and self.classes < self.collection_classes and self.anchor.is_much_harder:
            return "easy_classes"
        return None

    @property
    def doubts_more_images(self) -> bool:
        """Whether it is withheld for evidence that more images gain less, and not for lack of the right cells."""
        return self.withheld_because not in (None, "no_anchor", "easy_classes")

    @property
    def law(self) -> ErrorLaw:
        """The law for the whole collection."""
        return self.anchor.law if self.anchor else self.fitted_law

    @property
    def furthest_images(self) -> int:
        return FURTHEST_FACTOR * max(self.curve)

    def accuracy(self, images: np.ndarray | float) -> Estimate:
        """Predict the class-averaged accuracy of the collection's classes, with these training images."""
        return 100 - self.law.error(images)

    def reaches(self, images: float) -> bool:
        """Say whether the law holds at this size. With too few images it stops at chance, which is no forecast."""
        return self.accuracy(images).value > 100 / self.law.classes + ALLOWED_MISS

    def gain(self, have: np.ndarray | float, add: np.ndarray | float) -> Estimate:
        return self.accuracy(have + add) - self.accuracy(have)


def fit_forecast(results: StudyResults) -> Forecast | None:
    """Fit a learning curve that has enough sizes: one that can be anchored, and of those the one with most classes."""
    collection_classes = int((results.collection.index.classes["train"] > 0).sum())
    choices = [
        (recipe, curve)
        for recipe in results.recipes
        for curve in recipe.learning_curves.values()
        if len(curve) >= FEWEST_SIZES
    ]
    if not choices:
        return None

    def whole_collection_cell(curve: Mapping[int, SeedAggregate]) -> SeedAggregate | None:
        return _with_most_images_like(
            curve, results, lambda point: point.subset.classes == collection_classes
        )

    def merit(curve: Mapping[int, SeedAggregate]) -> tuple[bool, int, int]:
        classes = curve[max(curve)].subset.classes
        return classes == collection_classes or whole_collection_cell(curve) is not None, classes, len(curve)

    recipe, curve = max(choices, key=lambda choice: merit(choice[1]))
    law = ErrorLaw.fit(curve)
    reference = curve[max(curve)].subset
    larger = _with_most_images_like(
        curve,
        results,
        lambda point: point.subset.labels == reference.labels and min(point.subset.counts) > max(curve),
    )
    whole = whole_collection_cell(curve)
    return Forecast(
        recipe=recipe,
        classes=reference.classes,
        collection_classes=collection_classes,
        curve=curve,
        fitted_law=law,
        back_test=_check(ErrorLaw.fit({size: curve[size] for size in sorted(curve)[:-1]}), curve[max(curve)]),
        larger_cell_check=_check(law, larger) if larger else None,
        anchor=_anchor(law, whole) if whole else None,
    )


def _with_most_images_like(
    curve: Mapping[int, SeedAggregate], results: StudyResults, is_wanted: Callable[[SeedAggregate], bool]
) -> SeedAggregate | None:
    """Find the largest wanted cell that has the curve's recipe, and is not on the curve."""
    may_differ = ("dataset", "training.sampling", "remedy")
    recipe = curve[max(curve)].settings_without(*may_differ)
    points = [
        point
        for point in results.points
        if point not in curve.values() and is_wanted(point) and point.settings_without(*may_differ) == recipe
    ]
    return max(points, key=lambda point: (point.subset.train_images, point.merit), default=None)


def _counts_of_tested_classes(point: SeedAggregate) -> np.ndarray:
    return point.first.train_counts[np.unique(point.first.targets)]


def _check(law: ErrorLaw, point: SeedAggregate) -> CurveCheck:
    predicted = 100 - law.error(_counts_of_tested_classes(point))
    return CurveCheck(point=point, predicted=predicted, measured=point.class_accuracy)


def _anchor(law: ErrorLaw, whole: SeedAggregate) -> Anchor:
    counts = _counts_of_tested_classes(whole)
    anchored = law.through(counts, 100 - whole.class_accuracy, whole.subset.classes)
    middle = count_that_halves(counts)
    if middle < counts.min():
        return Anchor(check=_check(law, whole), law=anchored, lead=None)
    is_common = whole.first.train_counts > middle
    lead = CurveCheck(
        point=whole,
        predicted=anchored.error(counts[counts <= middle]) - anchored.error(counts[counts > middle]),
        measured=whole.class_accuracy_of(is_common) - whole.class_accuracy_of(~is_common),
    )
    return Anchor(check=_check(law, whole), law=anchored, lead=lead)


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
