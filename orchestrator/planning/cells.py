"""From a grid point and a seed to a cell, and to the trial that serves it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import pandas as pd

from orchestrator.planning.collection import SplitCollection
from orchestrator.planning.inputs import InputResolver
from search_spaces.config.clashes import why_adjusted_twice
from search_spaces.config.keys import as_text, last_part
from search_spaces.config.settings import Settings
from search_spaces.config.study import GridPoint, SelectionMetric
from search_spaces.config.validation import with_values
from search_spaces.errors import BadInput, ConfigError, InsufficientData
from search_spaces.hashing import fingerprint
from search_spaces.methods import Method
from search_spaces.remedies import why_not_applicable
from search_spaces.shapes.subsets import (
    Subset,
    check_validation,
    draw_subset,
    hash_subset_images,
    hash_training_groups,
    list_subset_images,
    subset_in_fold,
)
from search_spaces.splits.index import SplitIndex
from search_spaces.splits.parts import VAL
from search_spaces.trials import BackboneSpec, TrialSpec, make_spec, resolve_defaults

RATIO_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False, kw_only=True)
class Trial:
    """A trial's spec, and the images that it is done on. `name` is that of a cell that asks for it."""

    spec: TrialSpec
    subset: Subset
    index: SplitIndex
    name: str

    @property
    def id(self) -> str:
        return self.spec.id

    @property
    def method(self) -> Method:
        return self.spec.method_info

    @property
    def workers(self) -> int:
        return self.spec.training.workers

    def images(self) -> pd.DataFrame:
        return list_subset_images(self.index, self.subset, self.spec.seed)


class Key(NamedTuple):
    """Names a row of a plan's table. `point` is the grid point's number."""

    point: int
    seed: int
    fold: int | None = None
    candidate: int | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Cell:
    """A row of a plan's table: a cell, one `fold` of it, or a `candidate` of its search.

    It has no trial if it is `short`, nor while it waits for a search.
    Under `split.folds`, the cell's own trial trains on all images and gives its model. Its folds give its numbers.
    """

    point: GridPoint
    seed: int
    settings: Settings
    fold: int | None = None
    candidate: int | None = None
    searched: dict[str, Any] = field(default_factory=dict)
    subset: Subset | None = None
    trial: Trial | None = None
    short: str | None = None  # why it cannot run

    @property
    def key(self) -> Key:
        return Key(self.point.number, self.seed, self.fold, self.candidate)

    @property
    def experiment(self) -> str:
        return self.point.experiment

    @property
    def at(self) -> str:
        """Where on its experiment's grid the cell is."""
        return " ".join(f"{last_part(key)}={text}" for key, text in self.place.items())

    @property
    def place(self) -> dict[str, str]:
        """Its variant, and the values of its grid and its search, as text."""
        variant = {"variant": self.settings.variant} if self.settings.variant else {}
        return {
            key: self.shown(key, value) for key, value in (variant | self.point.grid | self.searched).items()
        }

    @property
    def searched_at(self) -> str:
        """The values that a search gave it."""
        return " ".join(f"{last_part(key)}={as_text(value)}" for key, value in self.searched.items())

    @property
    def misses_ratio(self) -> bool:
        """Whether whole images make the dataset's imbalance ratio another than the one asked for."""
        ratio = self.settings.dataset.ratio
        return bool(ratio and self.subset and abs(self.subset.ratio / ratio - 1) > RATIO_TOLERANCE)

    def shown(self, key: str, value: Any) -> str:
        """Write one of its settings' values."""
        if key != "dataset.ratio" or not value:
            return as_text(value)
        return (
            f"{value:g} (really {self.subset.ratio:.3g})"
            if self.subset and self.misses_ratio
            else f"{value:g}"
        )

    @property
    def point_name(self) -> str:
        """The name that it shares with the same cell at other seeds."""
        return f"{self.experiment} {self.at}".strip()

    def __str__(self) -> str:
        seed = f" seed={self.seed}" if len(self.point.seeds) > 1 else ""
        fold = f" fold={self.fold}" if self.fold else ""
        return self.point_name + seed + fold


def trials_of(cells: Iterable[Cell]) -> list[Trial]:
    """List the cells' distinct trials."""
    return distinct_trials(cell.trial for cell in cells)


def distinct_trials(wanted: Iterable[Trial | None]) -> list[Trial]:
    """List each trial once, with the most workers that any cell asks for, and then the placeholders."""
    trials: dict[str, Trial] = {}
    placeholders = []
    for trial in filter(None, wanted):
        if not trial.id:
            placeholders.append(trial)
        elif trial.id not in trials or trial.workers > trials[trial.id].workers:
            trials[trial.id] = trial
    return [*trials.values(), *placeholders]


def backbones_of(trials: Iterable[Trial]) -> list[BackboneSpec]:
    """List the trials' distinct backbones."""
    return list({fingerprint(vars(trial.spec.model)): trial.spec.model for trial in trials}.values())


class CellFactory:
    """Makes the cells of one study, drawing each dataset once."""

    def __init__(
        self, collection: SplitCollection, inputs: InputResolver, select_by: SelectionMetric
    ) -> None:
        self._select_by = select_by
        self._collection = collection
        self._inputs = inputs
        self._draw_subset = cache(partial(draw_subset, collection.index))
        self._index_in_fold = cache(collection.index.in_fold)

    def folds_of(self, point: GridPoint) -> list[int]:
        """List the folds that test any of a point's classes."""
        index = self._collection.index
        searches_the_dataset = point.search and any(key.startswith("dataset.") for key in point.search.space)
        if not index.folds or searches_the_dataset:
            return index.folds[: point.settings.tested_folds]
        try:
            labels = self._draw_subset(point.settings.dataset).labels
        except InsufficientData:
            return []
        tested = index.table[index.is_tested]
        return sorted(tested["fold"][tested["label"].isin(labels)].unique().tolist())[
            : point.settings.tested_folds
        ]

    def make(
        self, point: GridPoint, seed: int, searched: dict[str, Any] | None = None, fold: int | None = None
    ) -> Cell:
        """Make a point's cell, or one of its folds, with the values that a search proposed, if any."""
        cell = Cell(point=point, seed=seed, settings=point.settings, fold=fold, searched=searched or {})
        try:
            settings = with_values(point.written, searched) if searched else point.settings
            settings = self._inputs.with_defaults(point.written, searched or {}, settings)
            backbone = self._inputs.backbone(settings)
            cell = replace(cell, settings=resolve_defaults(settings, backbone))
            index, subset = self._draw_images(cell)
        except (InsufficientData, ConfigError) as problem:
            return replace(cell, short=f"in fold {fold}, {problem}" if fold else str(problem))
        trial = self._make_trial(cell, backbone, index, subset)
        short = why_adjusted_twice(trial.spec.training) or why_not_applicable(settings.remedy, trial.spec)
        return replace(cell, subset=subset, short=short, trial=None if short else trial)

    def _draw_images(self, cell: Cell) -> tuple[SplitIndex, Subset]:
        dataset = cell.settings.dataset
        with_validation = cell.point.search is not None or cell.settings.needs_validation
        if with_validation and self._collection.split.val == 0:
            raise BadInput(
                f"split.val is 0, but experiment {cell.experiment} chooses on validation data. Without it, only probes "
                "and training with training.select: last5 or last can run, with no search and no remedy."
            )
        subset = self._draw_subset(dataset)
        if not self._collection.split.folds:
            return self._collection.index, subset
        # Validation images are lost to training, so only a cell that chooses on them has any.
        index = self._index_in_fold(cell.fold, with_validation)
        subset = subset_in_fold(index, subset, dataset)
        check_validation(index, subset, needs_images=with_validation)
        return index, subset

    def _make_trial(self, cell: Cell, backbone: BackboneSpec, index: SplitIndex, subset: Subset) -> Trial:
        images_hash = hash_subset_images(index, subset, cell.seed)
        if cell.settings.method_info.cross_validates:
            images_hash += hash_training_groups(index, subset, cell.seed)
        sources = self._inputs.sources(cell.settings)
        # On balanced validation images the two measures are one, and so are the trials.
        select_by = "accuracy" if index.is_balanced(subset.validated_labels, VAL) else self._select_by
        spec = make_spec(cell.settings, cell.seed, backbone, subset, images_hash, sources, select_by)
        spec = replace(
            spec,
            images_root=self._collection.root.url,
            collection=self._collection.id,
            own_hooks=self._inputs.own_hooks(cell.settings),
        )
        self._inputs.try_own_code(spec, subset)
        return Trial(spec=spec, subset=subset, index=index, name=str(cell))
