"""From a grid point and a seed to a cell, and to the trial that serves it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from orchestrator.planning.collection import SplitCollection
from orchestrator.planning.inputs import InputResolver
from search_spaces.config.clashes import active_keys, keys_of_own_optimizer, why_adjusted_twice
from search_spaces.config.following import leader_of, source_of
from search_spaces.config.keys import as_text, last_part
from search_spaces.config.references import EXPERIMENT, experiments_needed, referenced
from search_spaces.config.settings import Settings
from search_spaces.config.study import GridPoint, Study
from search_spaces.config.validation import with_values
from search_spaces.errors import BadInput, ConfigError, InsufficientData
from search_spaces.hashing import fingerprint
from search_spaces.methods import Method
from search_spaces.metrics import classes_covered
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
from search_spaces.trials import BackboneSpec, Measuring, Reference, TrialSpec, make_spec, resolve_defaults
from search_spaces.wording import name_some
from trainables.backbones.model_config import classes_beside

RATIO_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False, kw_only=True)
class Trial:
    """A trial's spec, and the images that it is done on. `name` is that of a cell that asks for it."""

    spec: TrialSpec
    subset: Subset
    index: SplitIndex
    name: str
    needs: tuple["Trial", ...] = ()  # those whose models it starts from or learns from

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
        self, collection: SplitCollection, inputs: InputResolver, study: Study, select_by: str
    ) -> None:
        self._study = study
        self._select_by = select_by
        self._own_metrics = inputs.own_code.metrics(study.metrics, select_by)
        self._collection = collection
        self._inputs = inputs
        self._draw_subset = cache(partial(draw_subset, collection.index))
        self._index_in_fold = cache(collection.index.in_fold)

    def folds_of(self, point: GridPoint) -> list[int]:
        """List the folds that test any of a point's classes."""
        index = self._collection.index
        searches_the_dataset = point.search and any(
            key.startswith(("dataset.", "variant")) for key in point.search.keys
        )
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
        """Make a point's cell, or one of its folds, with the values that a search proposed, if any.

        Where a point only uses the model of one that searches, the values are that one's.
        """
        own_values = searched if searched and (point.search or point.leader) else {}
        cell = Cell(point=point, seed=seed, settings=point.settings, fold=fold, searched=own_values)
        try:
            written = point.written_for(own_values)
            settings = with_values(written, own_values) if own_values else point.settings
            settings = self._inputs.with_defaults(written, own_values, settings)
            if own_values and point.search:
                cell = replace(
                    cell, searched={key: own_values[key] for key in active_keys(own_values, settings)}
                )
            sources = {
                name: self._source_trial(cell, name, searched) for name in experiments_needed(settings)
            }
            start = sources.get(settings.start_from or "")
            backbone = self._inputs.backbone(settings, start.spec if start else None)
            cell = replace(cell, settings=resolve_defaults(settings, backbone))
            index, subset = self._draw_images(cell)
            self._check_classes(cell.settings, backbone, subset, sources)
        except (InsufficientData, ConfigError) as problem:
            return replace(cell, short=f"in fold {fold}, {problem}" if fold else str(problem))
        trial = self._make_trial(cell, backbone, index, subset, sources)
        short = why_adjusted_twice(trial.spec.training) or why_not_applicable(settings.remedy, trial.spec)
        return replace(cell, subset=subset, short=short, trial=None if short else trial)

    def _source_trial(self, cell: Cell, name: str, searched: dict[str, Any] | None) -> Trial:
        """Find the trial of another experiment in the same fold. If that has only one seed, it serves all."""
        point = source_of(cell.point, name, self._study.points)
        if len(point.seeds) > 1 and cell.seed not in point.seeds:
            raise BadInput(
                f"Experiment {cell.experiment} needs the model of {name} at seed {cell.seed}. Add that seed."
            )
        if cell.fold and cell.fold not in self.folds_of(point):
            raise InsufficientData(f"needs a model of {name}, which does not test that fold")
        seed = cell.seed if cell.seed in point.seeds else point.seeds[0]
        source = self.make(
            point, seed, searched if point.search or leader_of(point, self._study.points) else None, cell.fold
        )
        if source.trial is None:
            raise InsufficientData(f"needs the model of {source}, which is short")
        return source.trial

    def _check_classes(
        self, settings: Settings, backbone: BackboneSpec, subset: Subset, sources: Mapping[str, Trial]
    ) -> None:
        """Raise `InsufficientData` if a teacher, a kept classifier or the selecting metric lacks the classes for it."""
        for name in referenced(settings, EXPERIMENT):
            if lacking := sorted(set(subset.labels) - set(sources[name].subset.labels)):
                raise InsufficientData(f"has classes that its teacher {name} lacks: {name_some(lacking, 3)}")
        if settings.method_info.trains_on_images and settings.training.init == "keep":
            start = sources.get(settings.start_from or "")
            known = list(start.subset.columns) if start else classes_beside(backbone.weights_file)
            if known and known != list(subset.columns):
                raise InsufficientData(
                    "has other classes than the classifier that training.init: keep would take"
                )
        is_head = np.arange(subset.classes) < (subset.head_classes or 0)
        is_covered = classes_covered(
            self._select_by, np.array(subset.counts), is_head, self._study.report.shots
        )
        if not is_covered[: len(subset.validated_labels)].any():
            raise InsufficientData(f"validates no class that counts in select_by: {self._select_by}")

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

    def _make_trial(
        self,
        cell: Cell,
        backbone: BackboneSpec,
        index: SplitIndex,
        subset: Subset,
        sources: Mapping[str, Trial],
    ) -> Trial:
        settings, own_code = cell.settings, self._inputs.own_code
        images_hash = hash_subset_images(index, subset, cell.seed)
        if settings.method_info.cross_validates:
            images_hash += hash_training_groups(index, subset, cell.seed)
        hooks = own_code.hooks(settings)
        for key in {*cell.point.grid, *cell.searched}.intersection(keys_of_own_optimizer(hooks)):
            raise BadInput(
                f"{key} varies, and your recipe's optimizer would ignore it. Give that method a parameter "
                f"{last_part(key)}."
            )
        # On balanced validation images the two accuracies are one, and so are the trials.
        is_plain = self._select_by == "class_accuracy" and index.is_balanced(subset.validated_labels, VAL)
        teachers = [
            Reference(kind=EXPERIMENT, target=name, id=sources[name].id)
            for name in referenced(settings, EXPERIMENT)
        ]
        spec = make_spec(
            settings,
            cell.seed,
            backbone,
            subset,
            images_hash,
            own_code.sources(settings),
            references=(*own_code.files(settings), *teachers),
            select_by="accuracy" if is_plain else self._select_by,
            measuring=Measuring(
                own=self._own_metrics,
                head=tuple(sorted(subset.labels[: subset.head_classes or 0])),
                shots=self._study.report.shots,
            ),
            own_hooks=hooks,
            images_root=self._collection.root.url,
            collection=self._collection.id,
        )
        own_code.try_out(spec, subset)
        return Trial(spec=spec, subset=subset, index=index, name=str(cell), needs=tuple(sources.values()))
