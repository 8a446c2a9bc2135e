"""What it takes to check or repeat a study: the cells that are missing, the split, settings and versions."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import pandas as pd

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.planning.collection import SplitCollection
from orchestrator.report.blocks import Block, TableBlock
from orchestrator.report.formatting import with_marks
from search_spaces.config.keys import as_text
from search_spaces.splits.parts import PARTS, group_keys
from search_spaces.trials import Provenance, dotted_settings


def cells_without_numbers(results: StudyResults) -> Iterator[Block]:
    """List the cells that have not finished, or that diverged, and why."""
    rows: list[tuple[str, str, str | None]] = []
    for cell in results.state.cells():
        status = results.state.status(cell)
        if status.name != "done":
            rows.append((str(cell), status.name, status.reason))
    for run in results.cells:
        for output in run.outputs:
            result = output.result
            if result.outcome == "diverged":
                kept = f"epoch {result.best_epoch} is kept" if result.has_model else "it has no model"
                reason = f"the loss was not finite in epoch {result.epochs}; {kept}"
                rows.append((str(run.cell) if output is run.own else output.trial.name, "diverged", reason))
    if rows:
        table = pd.DataFrame(rows, columns=["Cell", "Status", "Reason"])
        yield TableBlock("missing-cells", "Short, failed, diverged and unfinished cells", "", table)


def superseded_cells(results: StudyResults) -> Iterator[Block]:
    """List the earlier runs' results that still have no successor."""
    rows = [
        {
            "Cell": with_marks(point.name, point.marks),
            "Classes": point.subset.classes,
            "Images": point.subset.train_images,
            "Seeds": len(point.runs),
            "Class accuracy": statistics.mean(run.metric("class_accuracy") or 0.0 for run in point.runs),
            "Accuracy": statistics.mean(run.metric("accuracy") or 0.0 for run in point.runs),
            "Collection": earlier.collection.id,
        }
        for earlier in results.superseded
        for point in earlier.points
    ]
    if rows:
        caption = (
            "The study or its collection has changed since these ran, and their successors have not finished. Each is "
            "the mean over its seeds, on its own test images. They enter no comparison or figure."
        )
        yield TableBlock("superseded", "Superseded results", caption, pd.DataFrame(rows))


def split_summary(results: StudyResults) -> Iterator[Block]:
    """Count each part's images, classes and groups."""
    collection = results.collection
    rows = []
    for part, images in _parts_or_folds(collection).items():
        groups = group_keys(images[images["group"] != ""]).nunique()
        rows.append((part, len(images), images["label"].nunique(), groups))
    table = pd.DataFrame(rows, columns=["Part", "Images", "Classes", "Groups"])
    settings = asdict(collection.split)
    del settings["test" if collection.split.folds else "folds_by"]  # it does not apply
    options = [f"{key} {as_text(value)}" for key, value in settings.items() if value is not None]
    caption = (
        f"Collection {collection.id}, read as {collection.read_as}; {len(collection.excluded):,} "
        f"images excluded. Split: {', '.join(options)}."
    )
    yield TableBlock("split", "The split", caption, table.loc[table["Images"] > 0, (table != 0).any()])


def _parts_or_folds(collection: SplitCollection) -> dict[str, pd.DataFrame]:
    table = collection.table
    if not collection.split.folds:
        return {part: table[table["split"] == part] for part in PARTS}
    is_tested = collection.index.is_tested
    folds = {f"fold {fold}": table[is_tested & (table["fold"] == fold)] for fold in collection.index.folds}
    return folds | {"never tested": table[~is_tested]}


def settings_and_versions(results: StudyResults) -> Iterator[Block]:
    """List every value that each setting took, and the versions and hardware that ran the trials."""
    values_of: dict[str, list[str]] = defaultdict(list)
    for run in results.cells:
        for key, value in _describe_run(run).items():
            if value is not None:
                values_of[key].append(as_text(value))
    if values_of:
        rows = [(key, ", ".join(dict.fromkeys(values_of[key]))) for key in sorted(values_of)]
        caption = "Every value that each took. results.csv says which cell had which."
        yield TableBlock(
            "settings", "Settings and versions", caption, pd.DataFrame(rows, columns=["Key", "Values"])
        )


def _describe_run(run: CellResult) -> dict[str, Any]:
    hardware, provenance = run.result.hardware, run.result.provenance or Provenance()
    return {
        **dotted_settings(run.cell.settings),
        "model.name": run.trial.spec.model.name,
        "model.weights": run.trial.spec.model.weights,
        "model revision": run.trial.spec.model.revision,
        "probe chosen": run.result.classifier,
        "seeds": run.cell.seed,
        **{f"version of {name}": version for name, version in run.result.versions.items()},
        "git commit": provenance.commit and provenance.commit[:12] + " (dirty)" * bool(provenance.dirty),
        "installed packages": provenance.packages,
        "hardware": f"{hardware.name} ({hardware.device}), {hardware.workers} × {hardware.threads} threads",
    }
