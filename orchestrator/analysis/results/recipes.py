"""The points that share a recipe, found by what they trained on rather than by their experiments' names."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from orchestrator.analysis.results.aggregates import SeedAggregate
from orchestrator.analysis.results.learning import has_fixed_schedule
from orchestrator.analysis.statistics.intervals import Estimate
from search_spaces.methods import METHODS, Method
from search_spaces.shapes.subsets import Subset


class UniformSize(NamedTuple):
    """The size of a dataset with equal classes."""

    classes: int
    images: int  # in each class


@dataclass(frozen=True)
class HeadTailPoint:
    """A dataset with one count in the head and one in the tail. With equal counts, a uniform one serves."""

    aggregate: SeedAggregate
    head_classes: int
    head_images: int
    tail_images: int

    @property
    def classes(self) -> int:
        return self.aggregate.subset.classes

    @property
    def tail_classes(self) -> int:
        return self.classes - self.head_classes

    @property
    def is_uniform(self) -> bool:
        return self.head_images == self.tail_images

    def estimate(self, metric: str) -> Estimate | None:
        return self.aggregate.estimate(metric, self.head_classes)

    def error(self, metric: str) -> Estimate | None:
        return self.aggregate.error(metric, self.head_classes)

    def mean(self, metric: str) -> float:
        return self.aggregate.mean(metric, self.head_classes)


class PartModels(NamedTuple):
    """The models that trained on a dataset's head alone and on its tail alone, if they were run."""

    head: SeedAggregate | None
    tail: SeedAggregate | None


@dataclass(frozen=True, eq=False, kw_only=True)
class RecipeGroup:
    """Points that differ only in their data and how it is sampled."""

    method: Method
    points: list[SeedAggregate]
    # The settings in which the recipe differs from the commonest one of its method
    distinctive_settings: dict[str, Any]

    def find(
        self, subset: Subset, ranks: slice = slice(None), sampling: str = "natural"
    ) -> SeedAggregate | None:
        """Find the point that trained and validated on just these of a dataset's classes, with the same counts."""
        wanted = Subset(subset.labels[ranks], subset.counts[ranks])
        matches = [
            point
            for point in self.points
            if (point.subset.labels, point.subset.counts) == (wanted.labels, wanted.counts)
            and (wanted.is_uniform or point.sampling == sampling)
            and not point.subset.validates_on_head
        ]
        return max(matches, key=lambda point: len(point.runs), default=None)

    def part_models(self, subset: Subset, head_classes: int | None = None) -> PartModels:
        head_classes = head_classes or subset.head_classes
        return PartModels(
            self.find(subset, slice(head_classes)), self.find(subset, slice(head_classes, None))
        )

    @cached_property
    def _whole_datasets(self) -> list[SeedAggregate]:
        """The points that start from the first class and validate on all. Of equals, the last has the most seeds."""
        whole = [
            point
            for point in self.points
            if point.settings.dataset.train_on != "tail" and not point.subset.validates_on_head
        ]
        return sorted(whole, key=lambda point: len(point.runs))

    @cached_property
    def uniform(self) -> dict[UniformSize, SeedAggregate]:
        """The uniform datasets, from the smallest up."""
        by_size = {
            UniformSize(point.subset.classes, point.subset.counts[0]): point
            for point in self._whole_datasets
            if point.subset.is_uniform
        }
        return {size: by_size[size] for size in sorted(by_size)}

    @cached_property
    def learning_curves(self) -> dict[int, dict[int, SeedAggregate]]:
        """For each number of classes, the uniform datasets by images per class."""
        curves: dict[int, dict[int, SeedAggregate]] = {}
        for size, point in self.uniform.items():
            curves.setdefault(size.classes, {})[size.images] = point
        return curves

    @cached_property
    def head_tail_points(self) -> list[HeadTailPoint]:
        """The naturally sampled head-and-tail datasets, with the uniform one that each starts from, if it was run."""
        by_size = {}
        for point in self._whole_datasets:
            subset = point.subset
            has_two_levels = point.settings.dataset.shape in ("head_tail", "uniform")
            is_natural = point.sampling == "natural"
            if not (has_two_levels and is_natural and subset.head_classes and _has_tail(subset)):
                continue
            head_images = subset.counts[0]
            tail_images = subset.counts[-1]
            fixed_sizes = (subset.classes, subset.head_classes, tail_images)
            by_size[*fixed_sizes, head_images] = HeadTailPoint(
                point, subset.head_classes, head_images, tail_images
            )
            if baseline := self.uniform.get(UniformSize(subset.classes, tail_images)):
                by_size[*fixed_sizes, tail_images] = HeadTailPoint(
                    baseline, subset.head_classes, tail_images, tail_images
                )
        return [by_size[size] for size in sorted(by_size)]

    @cached_property
    def growing_heads(self) -> list[list[HeadTailPoint]]:
        """The head-and-tail datasets, in series along which only the head's images grow."""
        series = defaultdict(list)
        for point in self.head_tail_points:
            series[point.classes, point.head_classes, point.tail_images].append(point)
        return list(series.values())

    @cached_property
    def long_tails(self) -> list[SeedAggregate]:
        """The power laws with a head and a tail, and the whole collection if it was given a head; smallest first."""
        distinct = {
            (point.subset.head_classes, point.subset.counts): point
            for point in self._whole_datasets
            if point.settings.dataset.shape in ("power_law", "all")
            and point.sampling == "natural"
            and _has_tail(point.subset)
        }
        return sorted(
            distinct.values(), key=lambda point: (point.subset.head_classes, point.subset.train_images)
        )

    @property
    def long_tails_with_parts(self) -> list[SeedAggregate]:
        """The long tails whose head or tail was also trained alone."""
        return [point for point in self.long_tails if any(self.part_models(point.subset))]


def _has_tail(subset: Subset) -> bool:
    return subset.head_classes is not None and subset.head_classes < subset.classes


def group_by_recipe(points: Sequence[SeedAggregate]) -> list[RecipeGroup]:
    """Group points by method, and within a method from the commonest recipe down."""
    recipe_of = _recipes_of(points)
    sharing_recipe = defaultdict(list)
    for point in points:
        sharing_recipe[repr(recipe_of[point])].append(point)
    commonest_first = sorted(sharing_recipe.values(), key=len, reverse=True)
    groups = []
    for method in METHODS.values():
        of_method = [members for members in commonest_first if members[0].method == method]
        for members in of_method:
            usual = recipe_of[of_method[0][0]]
            distinctive = {
                key: value for key, value in recipe_of[members[0]].items() if usual.get(key) != value
            }
            groups.append(RecipeGroup(method=method, points=members, distinctive_settings=distinctive))
    return groups


def _recipes_of(points: Sequence[SeedAggregate]) -> dict[SeedAggregate, dict[str, Any]]:
    """A limit on the epochs that goes with a dataset's size is no other recipe. One that varies on a dataset is."""
    limits = defaultdict(set)
    for point in points:
        limits[repr(point.settings_without("training.max_epochs"))].add(point.settings.training.max_epochs)
    are_compared = any(len(values) > 1 for values in limits.values())
    recipes = {}
    for point in points:
        limit = [] if are_compared or has_fixed_schedule(point.settings.training) else ["training.max_epochs"]
        recipes[point] = point.settings_without("dataset", "training.sampling", *limit)
    return recipes
