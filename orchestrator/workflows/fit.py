"""From a collection to its best model: a probe first, and then whatever there is time for."""

import logging
import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from orchestrator.analysis.results.collecting import collect_table
from orchestrator.analysis.results.model_summary import ModelSummary, summarise_model
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.curation.audit import Audit
from orchestrator.curation.copies import copies_that_can_stay_together
from orchestrator.curation.decisions import disputed_items
from orchestrator.curation.review_folder import ReviewFolder, with_lower_case_booleans
from orchestrator.curation.review_page import Review
from orchestrator.execution.capacity import DEFAULT_MAX_WAIT, ComputeOptions
from orchestrator.execution.listeners.mlflow_recorder import MlflowRecorder
from orchestrator.execution.machines import Machines
from orchestrator.execution.repair import repaired_state
from orchestrator.execution.runner import Runner
from orchestrator.fitting.improving import ModelImprover
from orchestrator.fitting.options import COPIES_FILE, gather_options
from orchestrator.fitting.study import FitStudy, design_fit
from orchestrator.planning.collection import SplitCollection, apply_split
from orchestrator.planning.dataframes import CollectionLike, as_file
from orchestrator.planning.inputs import InputResolver
from orchestrator.planning.kept_split import earlier_split
from orchestrator.planning.loading import Overrides
from orchestrator.planning.plan import plan_on
from orchestrator.planning.state import StudyState
from orchestrator.report.footnotes import with_footnotes
from orchestrator.report.model_summary import describe_acceptance, describe_model, describe_related_triage
from orchestrator.workflows.audit import audit_study
from orchestrator.workflows.export import Export, check_export_folder, choose_cell, write_export
from orchestrator.workflows.report import conclude, open_recorder
from orchestrator.workflows.run import check_some_cell_can_run, compute_missing, holding_workspace
from search_spaces.errors import BadInput, TrialsFailed
from search_spaces.wording import counted, name_some
from storage.collection.disagreements import describe_disagreements
from storage.collection.loading import Collection, with_copies_joined
from storage.fs.paths import AnyPath
from storage.fs.tables import write_csv
from storage.tracking.store import Tracking
from storage.workspace.examples import Examples
from storage.workspace.layout import Workspace
from storage.workspace.study_folder import StudyFolder
from trainables.inference.onnx_file import check_onnx_is_installed

log = logging.getLogger("longtail.fit")


@dataclass(frozen=True, kw_only=True)
class FitOutcome:
    """What `fit` made. Accuracies are cross-validated and in percent, and None where they cannot be measured."""

    images: int
    classes: int
    method: str
    class_accuracy: float | None
    class_accuracy_low: float | None
    class_accuracy_high: float | None
    accuracy_is_for: str
    grouped_by: tuple[str, ...]
    groups: int
    ungrouped_class_accuracy: float | None  # what folds that ignore the groups would have stated
    common_class_accuracy: float | None
    rare_class_accuracy: float | None
    unmeasured_classes: tuple[str, ...]
    accepted_share: float | None
    flagged: int  # labels that look wrong
    duplicates: int  # pairs of copies that folds by group would not have kept together by themselves
    model: str
    study: str
    report: str
    summary: tuple[str, ...]
    advice: str


def fit_model(
    collection: CollectionLike,
    output: AnyPath,
    *,
    model: AnyPath | None = None,
    minutes: float | None = None,
    corrections: AnyPath | Sequence[AnyPath] = (),
    workspace: AnyPath | None = None,
    overrides: Overrides = None,
    address: str | None = None,
    device: str = "auto",
    max_wait: float = DEFAULT_MAX_WAIT,
    forget: bool = False,
    onnx: bool = False,
    force: bool = False,
) -> FitOutcome:
    """Write a study for a collection, run it, export its best model, and write its report."""
    if minutes is not None and minutes < 0:
        raise BadInput(f"minutes is at least 0, not {minutes}.")
    deadline = math.inf if minutes is None else time.time() + 60 * minutes
    machines = Machines(ComputeOptions(address=address, device=device, max_wait=max_wait))
    if onnx:
        check_onnx_is_installed()
    collection, workspace = as_file(collection, workspace, overrides)
    options = gather_options(collection, model, corrections, workspace, overrides, forget, output)
    folder = check_export_folder(str(output), Workspace.open(options.workspace.url), force)
    if not force:
        options.check_study_not_edited()
    has_gpus = machines.has_gpus()
    design, labelled = design_fit(options, has_gpus)
    study = design.study()

    with holding_workspace(study) as (study_folder, lock_lost):
        opened = study_folder.workspace
        # The store in the workspace takes seconds to start, and `longtail ui` fills it in when it is wanted.
        tracking = Tracking.of(study)
        recorder = open_recorder(study, study_folder) if tracking and not tracking.folder else None
        labelled, audit = audit_study(study, labelled, opened, machines, thorough=False)
        on_disputes = _offer_disagreements(labelled, opened)
        on_copies = None
        if study.collection.duplicates is None and study.collection.finds_related and len(audit.duplicates):
            design, on_copies = _keeping_copies_together(design, labelled, audit.duplicates)
        labelled = with_copies_joined(labelled, design.study().collection.duplicates)
        fitting = _Fitting(
            apply_split(labelled, study.split, earlier_split(study)),
            study_folder,
            machines,
            recorder,
            lock_lost,
        )
        results = fitting.run_probe(design)
        Examples(audit.best_examples, labelled.root, opened).keep(results.collection.id)
        # A model that more than a probe went into stays until its replacement is whole.
        owed = dict(options.gainful) if results.featured and (folder / "MLmodel").exists() else {}
        if not owed:
            export = write_export(results, choose_cell(results, "probe"), folder, onnx, force)
        may_spend = has_gpus if minutes is None else minutes > 0
        improver = ModelImprover(
            design, results, fitting.plan, fitting.run, machines, deadline, may_spend, owed
        )
        for results in improver.steps():
            assert results.featured
            # Also where the winner stays, since the accuracy on its card allows for each rival.
            export = write_export(results, results.featured.best_run, folder, onnx, force)
            improver.design.write(improver.gainful)
        outcome = conclude(results, recorder)
        if outcome.unrecorded:
            log.warning("%s", outcome.unrecorded)
    return _describe(
        export, str(output), design, audit, outcome.report, [on_copies, *improver.describe(), on_disputes]
    )


def _offer_disagreements(collection: Collection, workspace: Workspace) -> str | None:
    """Make a page for the images on which the files of corrections disagree, and say where it is."""
    if not collection.disputed:
        return None
    items = disputed_items(collection.disputed, lambda image: (collection.root / image).url)
    folder = ReviewFolder((workspace.path / "disagreements").url, [], [], force=True)
    folder.write({}, Review(kind="review", items=items, classes=collection.table["label"].unique().tolist()))
    return f"{describe_disagreements(collection.disputed)} Settle them on {folder.page}, and fit again with that file."


def _keeping_copies_together(
    design: FitStudy, collection: Collection, copies: pd.DataFrame
) -> tuple[FitStudy, str]:
    """Write the copies beside the study, and name them in it, so that `longtail run` deals the same folds."""
    kept = copies_that_can_stay_together(collection, copies)
    write_csv(design.options.workspace / COPIES_FILE, with_lower_case_booleans(kept))
    text = f"Pairs of copies found: {len(copies):,}, besides any within one group. Each is kept in one fold"
    if len(kept) < len(copies):
        text += f", except {len(copies) - len(kept):,} that would have joined too many groups"
    return design.with_keys({"collection": {"duplicates": COPIES_FILE}}), f"{text}."


@dataclass(frozen=True)
class _Fitting:
    """Runs the study in a workspace that is held."""

    collection: SplitCollection
    folder: StudyFolder
    machines: Machines
    recorder: MlflowRecorder | None
    lock_lost: threading.Event

    def plan(self, design: FitStudy) -> StudyState:
        study = design.study()
        inputs = InputResolver(
            study.folder, self.folder.resolved_inputs(), pixel_range=self.collection.pixel_range
        )
        state = repaired_state(plan_on(self.collection, study, self.folder, inputs))
        check_some_cell_can_run(state.only(study.experiments[-1:]))
        return state

    def run(self, design: FitStudy, state: StudyState, deadline: float) -> StudyResults:
        """Run the study's last experiment. One that failed before it is not tried again."""
        design.write()
        options = replace(
            self.machines.options,
            in_process=not self.machines.address,
            all_cores=True,
            only=tuple(state.plan.study.experiments[-1:]),
            deadline=deadline,
        )
        compute_missing(state, Runner(state, options, self.lock_lost), self.recorder)
        return StudyResults(state)

    def run_probe(self, design: FitStudy) -> StudyResults:
        """Run the probe to its end, whatever the time, so that there is always a model."""
        state = self.plan(design)
        for warning in state.plan.warnings:
            log.warning("Note: %s", warning)
        results = self.run(design, state, math.inf)
        if not results.cells:
            raise TrialsFailed(f"The probe failed: {state.status(state.cells()[0]).reason}")
        return results


def _describe(
    export: Export, output: str, design: FitStudy, audit: Audit, report: str, notes: Sequence[str | None]
) -> FitOutcome:
    run = export.run
    summary = summarise_model(run, export.results)
    triage = export.results.triage(run)
    notes = [
        describe_acceptance(triage.outcome) if triage else None,
        *describe_related_triage(export.results.related_triage(run)),
        _describe_audit(audit),
        *notes,
    ]
    accuracy = summary.class_accuracy
    low, high = accuracy.interval if accuracy else (math.nan, math.nan)
    opening = (
        f"Wrote {output}: {run.trial.method.description.lower()} {run.trial.spec.model.name}, trained on "
        f"{counted(run.subset.train_images, 'image')} of {counted(run.subset.classes, 'class')}."
    )
    return FitOutcome(
        images=run.subset.train_images,
        classes=run.subset.classes,
        method=run.trial.method.name,
        class_accuracy=accuracy.value if accuracy else None,
        class_accuracy_low=None if math.isnan(low) else low,
        class_accuracy_high=None if math.isnan(high) else high,
        accuracy_is_for=summary.holds_for,
        grouped_by=summary.grouped_by,
        groups=summary.groups,
        ungrouped_class_accuracy=run.result.ungrouped_class_accuracy,
        common_class_accuracy=summary.common.class_accuracy.value if summary.common else None,
        rare_class_accuracy=summary.rare.class_accuracy.value if summary.rare else None,
        unmeasured_classes=summary.unmeasured,
        accepted_share=triage.outcome.accepted if triage else None,
        flagged=int(audit.labels["flagged"].sum()),
        duplicates=len(audit.duplicates),
        model=output,
        study=str(design.file),
        report=report,
        summary=tuple(with_footnotes([opening, *describe_model(summary), *filter(None, notes)])),
        advice=_advise(summary, export.results),
    )


def _describe_audit(audit: Audit) -> str:
    flagged = int(audit.labels["flagged"].sum())
    return (
        f"Labels that look wrong: {flagged:,}. `longtail audit` shows them."
        if flagged
        else "No label looks wrong."
    )


def _advise(summary: ModelSummary, results: StudyResults) -> str:
    if summary.class_accuracy is None:
        return (
            "add images from other groups, or --set collection.columns.group=none for a flattering estimate."
        )
    wanted = collect_table(results, forecast=None)["label"].tolist()[:3]
    which = f", above all of {name_some(wanted)}," if wanted else ""
    return f"add images{which} and fit again. Only new images go through the network."
