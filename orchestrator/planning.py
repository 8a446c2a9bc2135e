"""The plan: a study's cells, the trials that serve them, and how far each has come."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from orchestrator.cautions import collection_warnings
from orchestrator.cells import Cell, CellMaker
from orchestrator.loading import open_collection
from orchestrator.searches import PointSearch
from search_spaces.config.study import Study
from search_spaces.errors import name_some
from search_spaces.shapes.subsets import SplitIndex
from search_spaces.trials import dotted
from storage.fs.tables import write_csv, write_parquet
from storage.workspace.layout import Workspace
from trainables.backbones.imagenet import seen_in_imagenet


class Plan:
    """What a study comes to on its collection. Making one starts no Ray and trains nothing."""

    def __init__(self, study: Study, annotations_only: bool = False) -> None:
        self.study = study
        self.workspace = Workspace.open(study.workspace)
        cache = self.workspace.cache if (self.workspace.place / "workspace.json").exists() else None
        self.collection, table = open_collection(study, annotations_only, cache)
        self.pool = SplitIndex(table, study.split)
        self.maker = CellMaker(self.pool, study.folder, self.collection.root, self.pool.id)
        self._fixed = {
            index: [self.maker.make(point, seed) for seed in point.seeds]
            for index, point in enumerate(study.points)
            if not point.search
        }
        self.searches = {
            index: PointSearch(point, self.maker, self.workspace)
            for index, point in enumerate(study.points)
            if point.search
        }
        self._won: dict[tuple[int, str], list[Cell]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Read from the workspace what has finished and what has failed."""
        for search in self.searches.values():
            search.reload()
        self.results = self.workspace.results()
        unfinished = (self.workspace.trial(id) for id in self.workspace.trial_ids() if id not in self.results)
        self.failures = {folder.id: cause for folder in unfinished if (cause := folder.failure())}

    @property
    def cells(self) -> list[Cell]:
        """List the cells in the study's order."""
        return [cell for index in range(len(self.study.points)) for cell in self.cells_of(index)]

    def cells_of(self, index: int) -> list[Cell]:
        """List one grid point's cells. A search's have no trial until it has a winner."""
        if index in self._fixed:
            return self._fixed[index]
        search = self.searches[index]
        settled = all(
            not one.spec or search.result(one, self.results) or one.spec.id in self.failures
            for one in search.candidates
        )
        winner = search.winner(self.results) if settled and not search.to_propose else None
        if not (winner and winner.spec):
            return [replace(search.sample, seed=seed, spec=None, searched={}) for seed in search.point.seeds]
        if (key := (index, winner.spec.id)) not in self._won:
            self._won[key] = [
                self.maker.make(search.point, seed, winner.searched) for seed in search.point.seeds
            ]
        return self._won[key]

    @property
    def candidates(self) -> list[Cell]:
        """List every search's candidates so far."""
        return [candidate for search in self.searches.values() for candidate in search.candidates]

    def result(self, cell: Cell) -> dict[str, Any] | None:
        """Return the result of a cell's trial. A pruned one serves only its own search."""
        result = self.results.get(cell.spec.id) if cell.spec else None
        return result if result and result["outcome"] != "pruned" else None

    def lacks_remedy(self, cell: Cell) -> bool:
        """Say whether a cell's trial has a model to which its remedy has not been fitted."""
        if cell.spec is None or cell.settings.remedy == "none" or "accuracy" not in (self.result(cell) or {}):
            return False
        return self.workspace.trial(cell.spec.id).fitted(cell.settings.remedy) is None

    def status(self, cell: Cell) -> tuple[str, str | None]:
        """Return `todo`, `done`, `failed` or `short`, with the reason for the last two."""
        if cell.short:
            return "short", cell.short
        if cell.spec is None:
            tried = [one.spec.id for one in self.candidates if one.point is cell.point and one.spec]
            failed = tried and all(id in self.failures for id in tried)
            return ("failed", self.failures[tried[0]]) if failed else ("todo", None)
        if self.result(cell) and not self.lacks_remedy(cell):
            return "done", None
        cause = (
            self.workspace.trial(cell.spec.id).failure()
            if self.result(cell)
            else self.failures.get(cell.spec.id)
        )
        return ("failed", cause) if cause else ("todo", None)

    def to_json(self) -> dict[str, Any]:
        """Describe the plan as `plan --json` does."""
        rows = []
        for index, point in enumerate(self.study.points):
            for cell in self.cells_of(index):
                settings, trial = dotted(cell.settings), cell.spec.id if cell.spec else None
                if point.search and not cell.spec and not cell.short:
                    settings |= dict.fromkeys(point.search.space)
                    trial = f"search-{self.searches[index].id[:8]}-{cell.seed}"
                status, reason = self.status(cell)
                rows.append(
                    {
                        "experiment": point.experiment,
                        "seed": cell.seed,
                        "at": cell.at,
                        "settings": settings,
                        "classes": len(cell.draw.labels) if cell.draw else None,
                        "train_images": sum(cell.draw.counts) if cell.draw else None,
                        "trial": trial,
                        "status": status,
                        "reason": reason,
                    }
                )
        searches = [
            {
                "experiment": search.point.experiment,
                "trials": [one.spec.id for one in search.candidates if one.spec],
                "to_propose": search.to_propose,
            }
            for search in self.searches.values()
        ]
        trials = len({row["trial"] for row in rows} - {None})
        return {"trials": trials, "cells": rows, "searches": searches, "collection": self.pool.id}

    def write_inputs(self, cell: Cell) -> None:
        """Write a trial's spec and images as they are now: the collection may have moved since it ran."""
        assert cell.spec and cell.draw
        self.workspace.trial(cell.spec.id).write_inputs(cell.spec, self.pool.images(cell.draw, cell.seed))

    def record(self) -> None:
        """Write the cells and the collection's index into the workspace."""
        folder = self.workspace.collection(self.pool.id)
        if not (folder / "split.csv").exists():
            write_parquet(folder / "index.parquet", self.pool.table)
            write_csv(folder / "split.csv", self.pool.table[["image", "label", "group", "split"]])
        write_csv(folder / "excluded.csv", self.collection.excluded)
        self.workspace.cells.write_json(self.to_json())

    @cached_property
    def warnings(self) -> list[str]:
        """List what the user should know before trusting the numbers."""
        return [*collection_warnings(self.collection, self.pool), *self._model_warnings()]

    def _model_warnings(self) -> Iterator[str]:
        cells = [
            cell
            for cell in self.cells + [one.sample for one in self.searches.values()]
            if cell.spec and cell.draw
        ]
        labels = {
            label
            for cell in cells
            if cell.draw and cell.settings.model.weights == "pretrained"
            for label in cell.draw.labels
        }
        if seen := seen_in_imagenet(sorted(labels)):
            yield (
                f"ImageNet weights have already seen {len(seen):,} of these classes ({name_some(seen, 3)}), "
                "and perhaps some of the test images. Their accuracy will be flattered."
            )
        tuned = [cell.spec.model for cell in cells if cell.spec and cell.spec.method == "finetune"]
        if any(net.name.startswith("inception_v3") and not net.args.get("aux_logits") for net in tuned):
            yield "Inception-v3 trains without its auxiliary head, which is switched off or lacks its 299 pixels."
