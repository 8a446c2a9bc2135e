"""An exported model's card, and its table of classes."""

import numpy as np
import pandas as pd

from orchestrator.analysis.results.cell_results import CellResult
from orchestrator.analysis.results.model_summary import summarise_model
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.planning.collection import SplitCollection
from orchestrator.rendering import render
from orchestrator.report.footnotes import footnotes
from orchestrator.report.formatting import format_rows
from orchestrator.report.model_summary import (
    NO_TRIAGE,
    curve_table,
    describe_acceptance,
    describe_caveats,
    describe_model,
    describe_reach,
    describe_related_triage,
    describe_triage,
    triage_curve,
)
from storage.collection.samples import BOX_MARK
from storage.fs.paths import StoragePath
from storage.fs.tables import write_csv
from trainables.backbones.libraries import open_backbone
from trainables.backbones.model_config import is_layered, read_model_config
from trainables.backbones.model_files import SavedModel


def write_model_card(
    folder: StoragePath, results: StudyResults, run: CellResult, temperature: float | None
) -> None:
    """Write `README.md` and `classes.csv`."""
    classes = pd.DataFrame(
        {
            "label": run.classes,
            "train_images": run.train_counts,
            "test_images": np.bincount(run.targets, minlength=len(run.classes)),
            "accuracy": run.class_accuracies(),
        }
    )
    write_csv(folder / "classes.csv", classes)
    triage = results.triage(run)
    curve = curve_table(triage_curve(triage)) if triage else pd.DataFrame()
    trust = [NO_TRIAGE]
    if triage:
        trust = [
            describe_acceptance(triage.outcome),
            *describe_triage(triage),
            *describe_related_triage(results.related_triage(run)),
        ]
    summary = summarise_model(run, results)
    card = render(
        "model_card.md.j2",
        name=results.study.name,
        run=run,
        spec=run.trial.spec,
        backbone=open_backbone(run.trial.spec.model),
        is_layered=is_layered(read_model_config(folder)),
        own_code=SavedModel(folder).own_code,
        summary=describe_model(summary),
        reach=describe_reach(summary),
        collection=results.collection,
        split=_describe_split(results.collection),
        has_boxes=bool(results.collection.table["image"].str.contains(BOX_MARK, regex=False).any()),
        temperature=temperature,
        triage=trust,
        footnotes=footnotes([*trust, *(cell for row in format_rows(curve) for cell in row)]),
        curve_columns=list(curve.columns),
        curve=format_rows(curve),
        warnings=results.plan.warnings,
        caveats=describe_caveats(run),
        classes=format_rows(classes),
    )
    (folder / "README.md").write(card)


def _describe_split(collection: SplitCollection) -> str:
    split = collection.split
    if split.source == "given":
        return "The collection's own"
    text = f"{split.test} test and {split.val} validation images a class"
    if collection.index.classes["thin"].any():
        text = f"Up to {text}"
    if split.folds:
        text = f"{len(collection.index.folds)} folds"
    if collection.has_groups:
        text += f"; each group is on one side within a {split.scope}"
    return text
