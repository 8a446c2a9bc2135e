"""From a grid point and a seed to a cell, and to the trial that serves it."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import pandas as pd

from orchestrator.planning.collection import SplitCollection
from orchestrator.planning.inputs import InputResolver
from search_spaces.config.keys import as_text, last_part
from search_spaces.config.settings import Settings
from search_spaces.config.study import GridPoint
from search_spaces.config.validation import with_values
from search_spaces.errors import ConfigError, InsufficientData
from search_spaces.methods import Method
from search_spaces.remedies import why_not_applicable
from search_spaces.shapes.subsets import Subset, draw_subset, hash_subset_images, list_subset_images
from search_spaces.splits.index import SplitIndex
from search_spaces.trials import BackboneSpec, TrialSpec, make_spec, resolve_defaults


@dataclass(frozen=True, eq=False, kw_only=True)
class Trial:
    """A piece of work, and the images that it is done on. `name` is that of a cell that asks for it."""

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


@dataclass(frozen=True, eq=False, kw_only=True)
class Cell:
    """One row of the results. It has no trial if it is `short`, nor while its search goes on."""

    point: GridPoint
    seed: int
    settings: Settings
    searched: dict[str, Any] = field(default_factory=dict)
    subset: Subset | None = None
    trial: Trial | None = None
    short: str | None = None  # why it cannot run

    @property
    def experiment(self) -> str:
        return self.point.experiment

    @property
    def at(self) -> str:
        """Where on its experiment's grid the cell is."""
        values = self.point.grid | self.searched
        return " ".join(f"{last_part(key)}={as_text(value)}" for key, value in values.items())

    @property
    def point_name(self) -> str:
        """The name that it shares with the same cell at other seeds."""
        return f"{self.experiment} {self.at}".strip()

    def __str__(self) -> str:
        if len(self.point.seeds) > 1:
            return f"{self.point_name} seed={self.seed}"
        return self.point_name


def trials_of(cells: Iterable[Cell]) -> list[Trial]:
    """List the cells' distinct trials. Cells that share one may differ in workers, and the most are taken."""
    trials: dict[str, Trial] = {}
    for trial in (cell.trial for cell in cells if cell.trial):
        if trial.id not in trials or trial.workers > trials[trial.id].workers:
            trials[trial.id] = trial
    return list(trials.values())


class CellFactory:
    """Makes the cells of one study, drawing each dataset once."""

    def __init__(self, collection: SplitCollection, inputs: InputResolver) -> None:
        self._collection = collection
        self._inputs = inputs
        self._draw_subset = cache(partial(draw_subset, collection.index))

    def make(self, point: GridPoint, seed: int, searched: dict[str, Any] | None = None) -> Cell:
        """Make a point's cell, with the values that a search proposed, if any."""
        cell = Cell(point=point, seed=seed, settings=point.settings, searched=searched or {})
        try:
            settings = with_values(point.settings, searched) if searched else point.settings
            backbone = self._inputs.backbone(settings)
            cell = replace(cell, settings=resolve_defaults(settings, backbone))
            subset = self._draw_subset(settings.dataset)
        except (InsufficientData, ConfigError) as problem:
            return replace(cell, short=str(problem))
        cell = replace(cell, subset=subset, short=why_not_applicable(settings.remedy, settings.method_info))
        if cell.short:
            return cell
        return replace(cell, trial=self._make_trial(cell, backbone, subset))

    def _make_trial(self, cell: Cell, backbone: BackboneSpec, subset: Subset) -> Trial:
        index = self._collection.index
        images_hash = hash_subset_images(index, subset, cell.seed)
        loss_source = self._inputs.loss_source(cell.settings, subset)
        spec = make_spec(cell.settings, cell.seed, backbone, subset, images_hash, loss_source)
        spec = replace(spec, images_root=self._collection.root.url, collection=self._collection.id)
        return Trial(spec=spec, subset=subset, index=index, name=str(cell))
