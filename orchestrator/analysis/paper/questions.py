"""The numbers that answer the paper's four questions, for one recipe."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.power_laws import ErrorLaw
from orchestrator.analysis.results.recipes import HeadTailPoint, RecipeGroup
from orchestrator.analysis.statistics.intervals import Estimate


def point_with_most_images(recipe: RecipeGroup) -> SeedAggregate:
    """Find the dataset whose rarest class has the most images; of equals, the one with the fewest classes."""
    from_first_class = [point for point in recipe.points if point.settings.dataset.train_on != "tail"]
    return max(from_first_class or recipe.points, key=lambda point: (*_abundance(point), len(point.runs)))


def _abundance(point: SeedAggregate) -> tuple[int, int]:
    return min(point.subset.counts), -point.subset.classes


def by_most_images(recipes: Sequence[RecipeGroup]) -> list[RecipeGroup]:
    """Put first the recipes that were given the most images per class. Equals keep their order."""
    return sorted(recipes, key=lambda recipe: _abundance(point_with_most_images(recipe)), reverse=True)


@dataclass(frozen=True, kw_only=True)
class CostOfClasses:
    """Two uniform datasets with the same images per class."""

    images: int
    fewer: SeedAggregate
    more: SeedAggregate

    @property
    def added_error(self) -> Estimate:
        return self.fewer.class_accuracy - self.more.class_accuracy


def cost_of_classes(recipe: RecipeGroup) -> CostOfClasses | None:
    """Compare at the most images per class, and there over the widest range of classes."""
    comparisons = [
        CostOfClasses(images=small.images, fewer=recipe.uniform[small], more=recipe.uniform[large])
        for small, large in itertools.combinations(recipe.uniform, 2)
        if small.images == large.images
    ]
    return max(
        comparisons,
        key=lambda pair: (pair.images, pair.more.subset.classes / pair.fewer.subset.classes),
        default=None,
    )


@dataclass(frozen=True, kw_only=True)
class GainFromImages:
    """What ten times the images divide error by, and the datasets that this was fitted on."""

    factor: Estimate
    classes: int
    fewest_images: int
    most_images: int


def gain_from_images(recipe: RecipeGroup) -> GainFromImages | None:
    """Fit the learning curve with the widest range of images."""
    curves = {classes: curve for classes, curve in recipe.learning_curves.items() if len(curve) > 1}
    if not curves:
        return None
    classes = max(curves, key=lambda classes: (max(curves[classes]) / min(curves[classes]), classes))
    curve = curves[classes]
    factor = ErrorLaw.fit(curve).gain_from_tenfold()
    return GainFromImages(factor=factor, classes=classes, fewest_images=min(curve), most_images=max(curve))


@dataclass(frozen=True, kw_only=True)
class EffectOfGrowingHead:
    """How the tail's accuracy changes between the two ends of a series of heads."""

    smallest: HeadTailPoint
    largest: HeadTailPoint
    change: Estimate
    isolated_change: Estimate


def effect_of_growing_head(recipe: RecipeGroup) -> EffectOfGrowingHead | None:
    """Take the series in which the head grows most, if its tail has test images."""
    ends = [(series[0], series[-1]) for series in recipe.growing_heads if len(series) > 1]
    ends.sort(key=lambda pair: (pair[1].head_images / pair[0].head_images, pair[0].classes), reverse=True)
    for smallest, largest in ends:
        change = _change("tail_accuracy", smallest, largest)
        isolated_change = _change("tail_isolated_accuracy", smallest, largest)
        if change and isolated_change:
            return EffectOfGrowingHead(
                smallest=smallest, largest=largest, change=change, isolated_change=isolated_change
            )
    return None


def _change(metric: str, start: HeadTailPoint, end: HeadTailPoint) -> Estimate | None:
    before = start.estimate(metric)
    after = end.estimate(metric)
    return after - before if before and after else None


@dataclass(frozen=True, kw_only=True)
class EffectOfJointTraining:
    """How the tail's accuracy changes when it trains with the head rather than alone."""

    tail_classes: int
    change: Estimate


def effect_of_joint_training(recipe: RecipeGroup) -> EffectOfJointTraining | None:
    """Take the largest long tail that has a tail-only model."""
    for whole in reversed(recipe.long_tails):
        tail_model = recipe.part_models(whole.subset).tail
        joint = whole.estimate("tail_accuracy")
        alone = tail_model.estimate("accuracy") if tail_model else None
        if tail_model and joint and alone:
            return EffectOfJointTraining(tail_classes=tail_model.subset.classes, change=joint - alone)
    return None
