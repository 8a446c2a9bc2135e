"""Finished cells pooled over seeds, and found by what they are rather than by their experiments' names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from orchestrator.planning import Plan
from orchestrator.reports.intervals import Bootstrap, Estimate
from orchestrator.reports.measured import Measured
from search_spaces.config.keys import as_text, within
from search_spaces.shapes.subsets import Subset
from search_spaces.trials import dotted

METHODS = {"finetune": "fine-tune", "svm": "SVM"}


class Pooled:
    """One grid point, over the seeds that have a model."""

    def __init__(self, runs: list[Measured], bootstrap: Bootstrap) -> None:
        self.runs, self._bootstrap = runs, bootstrap
        self.first, self.draw, self.settings = runs[0], runs[0].draw, runs[0].cell.settings
        self.point = runs[0].cell.point
        self.flat = len(set(self.draw.counts)) == 1
        self.sampling = (
            "natural" if self.flat or self.settings.method == "svm" else self.settings.training.sampling
        )
        self._estimates: dict[tuple[str, int | None], Estimate | None] = {}

    def __str__(self) -> str:
        return f"{self.point.experiment} {self.first.cell.at}".strip()

    def estimate(self, metric: str, head: int | None = None) -> Estimate | None:
        """Estimate a metric, or return nothing if it covers no test image."""
        if (metric, head) not in self._estimates:
            right, weights = zip(*(run.outcomes(metric, head) for run in self.runs), strict=True)
            seeds = [run.cell.seed for run in self.runs]
            found = (
                self._bootstrap.accuracy(self.first.rows, right, weights[0], seeds)
                if weights[0].any()
                else None
            )
            self._estimates[metric, head] = found
        return self._estimates[metric, head]

    def mean(self, metric: str = "accuracy", head: int | None = None) -> float:
        """Return a metric's mean over seeds; NaN if it covers no test image."""
        return found.value if (found := self.estimate(metric, head)) else np.nan

    @property
    def accuracy(self) -> Estimate:
        found = self.estimate("accuracy")
        assert found, "a cell without test images is short"
        return found

    def spread(self, metric: str) -> str:
        """Write mean ± sample standard deviation over seeds."""
        values = [value for run in self.runs if (value := run.value(metric)) is not None]
        if not values:
            return ""
        return f"{np.mean(values):.1f}" + (f" ± {np.std(values, ddof=1):.1f}" if len(values) > 1 else "")

    @cached_property
    def by_class(self) -> np.ndarray:
        """Each class's mean accuracy, in rank order."""
        return np.mean([run.class_accuracies() for run in self.runs], axis=0)[np.argsort(self.first.ranks)]

    @cached_property
    def val_accuracy(self) -> float:
        return float(np.mean([run.val_accuracy or 0 for run in self.runs]))

    @property
    def best_run(self) -> Measured:
        return max(self.runs, key=lambda run: run.val_accuracy or 0)

    def settings_without(self, *sections: str) -> dict[str, Any]:
        """List the settings outside some sections. A searched one reads `searched`, whatever won."""
        flat = dotted(self.settings) | dict.fromkeys(self.first.cell.searched, "searched")
        skipped = (*sections, "training.workers")
        return {key: value for key, value in flat.items() if not any(within(key, other) for other in skipped)}


@dataclass(frozen=True)
class TwoLevel:
    """A dataset with one count in the head and one in the tail. With equal counts it is a uniform one."""

    pooled: Pooled
    head: int
    head_images: int
    tail_images: int

    @property
    def classes(self) -> int:
        return len(self.pooled.draw.labels)

    @property
    def name(self) -> str:
        return f"{self.head:,} head, {self.classes - self.head:,} tail"

    def mean(self, metric: str) -> float:
        return self.pooled.mean(metric, self.head)


@dataclass
class Family:
    """The points that share a recipe, and so differ only in their data and how it is sampled."""

    method: str
    recipe: dict[str, Any]
    name: str = ""
    points: list[Pooled] = field(default_factory=list)

    def find(
        self,
        draw: Subset,
        ranks: slice = slice(None),
        sampling: str = "natural",
        head_validates: int | None = None,
    ) -> Pooled | None:
        """Find the point that trained on just these of a dataset's classes, with the same counts."""
        wanted = (
            draw.labels[ranks],
            draw.counts[ranks],
            sampling if len(set(draw.counts[ranks])) > 1 else "natural",
            head_validates,
        )
        found = [
            one
            for one in self.points
            if (
                one.draw.labels,
                one.draw.counts,
                one.sampling,
                one.draw.head if one.draw.head_validates else None,
            )
            == wanted
        ]
        return max(found, key=lambda one: len(one.runs), default=None)

    @cached_property
    def _plain(self) -> list[Pooled]:
        """The points with a whole dataset and the usual validation. Of equals, the last has most seeds."""
        whole = [
            one
            for one in self.points
            if one.settings.dataset.train_on != "tail" and not one.draw.head_validates
        ]
        return sorted(whole, key=lambda one: len(one.runs))

    @cached_property
    def uniform(self) -> dict[tuple[int, int], Pooled]:
        """The uniform datasets, by classes and images per class."""
        return dict(
            sorted(
                {(len(one.draw.counts), one.draw.counts[0]): one for one in self._plain if one.flat}.items()
            )
        )

    @cached_property
    def curves(self) -> dict[int, dict[int, Pooled]]:
        """For each number of classes, the uniform datasets by images per class."""
        return {
            classes: {size[1]: one for size, one in self.uniform.items() if size[0] == classes}
            for classes, _ in self.uniform
        }

    def two_level(self, sampling: str = "natural") -> list[TwoLevel]:
        """List the head-and-tail datasets, each run of them led by its uniform baseline if that exists."""
        rows = {}
        for one in self._plain:
            counts, head = one.draw.counts, one.draw.head
            if (
                head
                and head < len(counts)
                and one.settings.dataset.shape in ("head_tail", "uniform")
                and (one.flat or one.sampling == sampling)
            ):
                rows[len(counts), head, counts[-1], counts[0]] = TwoLevel(one, head, counts[0], counts[-1])
                if baseline := self.uniform.get((len(counts), counts[-1])):
                    rows[len(counts), head, counts[-1], counts[-1]] = TwoLevel(
                        baseline, head, counts[-1], counts[-1]
                    )
        return [rows[key] for key in sorted(rows)]

    def series(self, sampling: str = "natural") -> list[list[TwoLevel]]:
        """Group the head-and-tail datasets into runs in which only the head's images grow."""
        runs: dict[tuple[int, int, int], list[TwoLevel]] = {}
        for row in self.two_level(sampling):
            runs.setdefault((row.classes, row.head, row.tail_images), []).append(row)
        return list(runs.values())

    @cached_property
    def long_tails(self) -> list[Pooled]:
        """The power laws with a head and a tail, and the whole collection if it was given a head; smallest first."""
        found = {
            (one.draw.head, one.draw.counts): one
            for one in self._plain
            if one.settings.dataset.shape in ("power_law", "all")
            and one.sampling == "natural"
            and 0 < (one.draw.head or 0) < len(one.draw.counts)
        }
        return sorted(found.values(), key=lambda one: (one.draw.head, sum(one.draw.counts)))

    def part_models(self, draw: Subset, head: int | None = None) -> tuple[Pooled | None, Pooled | None]:
        """Find a dataset's head-only and tail-only models."""
        head = head or draw.head
        return self.find(draw, slice(head)), self.find(draw, slice(head, None))


class Findings:
    """All that the report's sections draw on."""

    def __init__(self, plan: Plan, finished: Sequence[Measured]) -> None:
        self.plan, self.finished = plan, finished
        self.bootstrap = Bootstrap(plan.pool.table)
        runs: dict[int, list[Measured]] = {}
        for one in finished:
            if one.has_model:
                runs.setdefault(id(one.cell.point), []).append(one)
        self.points = [Pooled(each, self.bootstrap) for each in runs.values()]
        families: dict[str, Family] = {}
        for point in self.points:
            recipe = point.settings_without("dataset", "training.sampling")
            families.setdefault(repr(recipe), Family(point.settings.method, recipe)).points.append(point)
        self.families = sorted(families.values(), key=lambda one: (one.method == "svm", -len(one.points)))
        for family in self.families:
            family.name = METHODS[family.method] + self._distinction(family)

    def _distinction(self, family: Family) -> str:
        """Say how a recipe differs from the commonest one of its method."""
        usual = next(other for other in self.families if other.method == family.method).recipe
        own = [
            f"{key.rpartition('.')[2]} {as_text(value)}"
            for key, value in family.recipe.items()
            if usual.get(key) != value
        ]
        return f" ({', '.join(own)})" if own else ""

    @cached_property
    def featured(self) -> Pooled | None:
        """The model that one would use: of those with the most classes and images, the best on validation."""
        return max(
            self.points,
            key=lambda one: (
                len(one.draw.counts),
                sum(one.draw.counts),
                not one.draw.head_validates,
                one.val_accuracy,
            ),
            default=None,
        )
