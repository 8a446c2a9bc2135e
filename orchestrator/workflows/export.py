"""Exporting a cell's model as a folder that stands alone: for its own library, for `predict` and for MLflow."""

import logging
from dataclasses import dataclass

from orchestrator.analysis.results.cell_results import CellResult, read_candidates
from orchestrator.analysis.results.model_selection import ModelSelection
from orchestrator.analysis.results.model_summary import summarise_model
from orchestrator.analysis.results.study_results import StudyResults, read_results
from orchestrator.logs import logging_to_workspace
from orchestrator.planning.state import StudyState
from orchestrator.prediction.mlflow_model import write_mlflow_files, write_onnx_loader
from orchestrator.report.model_card import write_model_card
from orchestrator.report.model_summary import describe_caveats
from orchestrator.workflows.stop import SHORTEST_ID_PREFIX
from search_spaces.config.settings import is_chosen_on_validation
from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from search_spaces.remedies import REMEDY_NAMES, remedies_to_fit, why_not_applicable
from search_spaces.splits.parts import VAL
from search_spaces.wording import did_you_mean
from storage.fs.checksums import check_files, checksum_of, read_checksums
from storage.fs.outputs import EARLIER_CHECKSUMS, STAGING_FOLDER, is_as_written, is_within, replacing_files_in
from storage.fs.paths import DamagedFile, StoragePath, resolve_path
from storage.runtime import TRIAGE_FILE
from storage.tracking.mirror import register_model
from storage.tracking.store import Tracking
from storage.workspace.layout import OWN_FOLDERS, Workspace
from trainables.backbones.libraries import open_backbone
from trainables.backbones.model_files import SavedModel
from trainables.inference.model import RELATED_TRIAGE_FILE
from trainables.inference.nearness import NEARNESS_FILE
from trainables.inference.onnx_file import ONNX_FILE, ONNX_FILES, check_onnx_is_installed, write_onnx
from trainables.inference.origin import find_workspace, write_workspace_link
from trainables.outcome import library_versions
from trainables.posthoc.calibration import write_calibrated_model, write_nearness, write_thresholds
from trainables.posthoc.remedies import fit_remedies
from trainables.worker import Worker

log = logging.getLogger("longtail.export")


@dataclass(frozen=True, kw_only=True)
class Export:
    """An exported model, and where it came from."""

    folder: StoragePath
    run: CellResult
    results: StudyResults


def export_model(
    study: Study, trial: str, output: str, remedy: str | None = None, onnx: bool = False, force: bool = False
) -> Export:
    """Export a trial, or an experiment's best cell on validation. The workspace alone is enough."""
    if onnx:
        check_onnx_is_installed()
    workspace = Workspace.open(study.workspace)
    folder = check_export_folder(output, workspace, force)
    with logging_to_workspace(workspace):
        results = results_with(read_results(study), trial)
        run = choose_cell(results, trial)
        if remedy is not None:
            _ensure_remedy(run, remedy)
            run = run.with_remedy(remedy)
        return write_export(results, run, folder, onnx, force)


def check_export_folder(output: str, workspace: Workspace | None, force: bool = False) -> StoragePath:
    """Refuse a folder that holds anything but an earlier export. With `force`, refuse only what must stay."""
    folder = StoragePath(resolve_path(output))
    if folder.is_file():
        raise BadInput(f"{output} is a file, and is left as it is. Name a folder with -o.")
    for name in sorted(OWN_FOLDERS):
        if workspace and is_within(folder, workspace.path / name):
            raise BadInput(f"{output} is inside the workspace's {name}. Name another folder with -o.")
    is_empty = not set(folder.names()) - {STAGING_FOLDER, EARLIER_CHECKSUMS}
    if not (force or is_empty or _loader_files(folder) or "MLmodel" in (read_checksums(folder) or {})):
        raise BadInput(
            f"{output} is neither empty nor an earlier export, and is left as it is. Name another with -o, or add "
            "--force to write among its files."
        )
    return folder


def _loader_files(folder: StoragePath) -> list[str]:
    return [f"code/{name}" for name in (folder / "code").names() if name.startswith("longtail_model_")]


def write_export(
    results: StudyResults, run: CellResult, folder: StoragePath, onnx: bool = False, force: bool = False
) -> Export:
    """Write the weights, with the remedy and the calibration folded in, and the card."""
    if not run.folder.model.exists():
        advice = f"delete {run.folder.path}, and `longtail run` trains it again"
        raise DamagedFile.missing(run.folder.model, advice)
    for warning in describe_caveats(run):
        log.warning("Warning: %s", warning)
    earlier_files = [*_loader_files(folder), *ONNX_FILES] if _loader_files(folder) else []
    with replacing_files_in(folder, earlier_files, force) as staging:
        temperature = write_calibrated_model(run.folder, run.remedy, staging, *run.held_out_scores())
        _write_triage(staging, results, run, temperature)
        write_workspace_link(staging, folder, results.plan.workspace)
        write_model_card(staging, results, run, temperature)
        write_mlflow_files(staging, open_backbone(run.trial.spec.model), run.result.versions)
        if onnx:
            write_onnx(staging)
            write_onnx_loader(staging)
        _keep_edited_card(folder, staging)
    log.debug("Exported trial %s with remedy %s to %s", run.trial.id, run.remedy, folder)
    return Export(folder=folder, run=run, results=results)


def _write_triage(
    folder: StoragePath, results: StudyResults, run: CellResult, temperature: float | None
) -> None:
    stated, ungrouped = summarise_model(run, results).class_accuracy, run.result.ungrouped_class_accuracy
    if stated and (triage := results.triage(run)):
        write_thresholds(folder / TRIAGE_FILE, triage.thresholds_to_export(stated.value), temperature)
    if ungrouped and (related := results.related_triage(run)):
        write_thresholds(folder / RELATED_TRIAGE_FILE, related.thresholds_to_export(ungrouped), temperature)
        write_nearness(folder, run.folder)


def export_again(model: str, output: str, onnx: bool = False, force: bool = False) -> StoragePath:
    """Copy an exported folder with this release's loaders, and perhaps as ONNX too. `output` may be the folder."""
    if onnx:
        check_onnx_is_installed()
    source = StoragePath(resolve_path(model))
    saved = SavedModel(source)
    if not (source / "MLmodel").exists():
        raise BadInput(f"{model} is a trial's own model. Name its study and the trial to export it.")
    folder = check_export_folder(output, None, force)
    earlier_files = [*_loader_files(folder), *ONNX_FILES] if _loader_files(folder) else []
    recorded = read_checksums(source) or {}
    names = set(recorded if "MLmodel" in recorded else source.files()) - set(_loader_files(source))
    check_files(
        source, names & {"model.safetensors", TRIAGE_FILE, RELATED_TRIAGE_FILE, NEARNESS_FILE, *ONNX_FILES}
    )
    backbone = open_backbone(saved.loaded.backbone)
    with replacing_files_in(folder, earlier_files, force) as staging:
        for name in names:
            if (source / name).exists():
                (staging / name).write((source / name).read())
        if workspace := find_workspace(source):
            write_workspace_link(staging, folder, workspace)
        write_mlflow_files(staging, backbone, library_versions(backbone.package))
        if onnx:
            write_onnx(staging)
        if (staging / ONNX_FILE).exists():
            write_onnx_loader(staging)
        _keep_edited_card(folder, staging)
    return folder


def _keep_edited_card(folder: StoragePath, staging: StoragePath) -> None:
    """A model card is there to be added to, so one that is not as we wrote it is set aside."""
    card = folder / "README.md"
    recorded = (read_checksums(folder) or {}).get(card.name)
    if not (recorded and card.exists()):
        return
    found = checksum_of(card)
    if not is_as_written(folder, card.name) and found != checksum_of(staging / card.name):
        kept = folder / f"README.{found[:8]}.md"
        kept.write(card.read())
        log.warning("Note: %s had been edited, and is kept as %s.", card, kept.name)


def results_with(results: StudyResults, name: str) -> StudyResults:
    """Turn to an earlier run if only a superseded cell has this experiment or trial."""
    for each in (results, *results.superseded):
        runs = [run for run in each.cells if run.has_model]
        if any(run.cell.experiment == name for run in runs) or _cells_with_trial(runs, name):
            _refuse_if_damaged(results.state, name)
            return each
    return results


def choose_cell(results: StudyResults, name: str) -> CellResult:
    """Find the cell of a trial, or the best of an experiment's cells with the most classes."""
    _refuse_if_damaged(results.state, name)
    runs = [run for run in results.cells if run.has_model]
    matches = [run for run in runs if run.cell.experiment == name] or _cells_with_trial(runs, name)
    matches = matches or _cells_with_trial(read_candidates(results.state), name)
    if not matches and name in results.study.experiments:
        raise BadInput(
            f"The experiment {name} has no finished model yet. `longtail status` shows how far it is."
        )
    if not matches:
        known = list(dict.fromkeys(run.cell.experiment for run in runs))
        hint = f"Experiments with one: {', '.join(known)}." if known else "Start with `longtail run`."
        raise BadInput(
            f"{name} is no experiment or trial with a finished model.{did_you_mean(name, known)} {hint}"
        )
    most_classes = max(len(run.subset.labels) for run in matches)  # fewer are easier, and would always win
    matches = [run for run in matches if len(run.subset.labels) == most_classes]
    measured_by_folds = [point for point in results.points if point.first.folds and point.best_run in matches]
    if measured_by_folds:
        return ModelSelection(measured_by_folds).winner.best_run
    return max(matches, key=lambda run: (not run.subset.validates_on_head, run.merit))


def _refuse_if_damaged(state: StudyState, name: str) -> None:
    """Without its damaged cell, an experiment's second best would pass for its best."""
    for cell in state.cells_and_folds() + state.candidates():
        trial_id = cell.trial.id if cell.trial else ""
        is_named = cell.experiment == name or (len(name) >= SHORTEST_ID_PREFIX and trial_id.startswith(name))
        if is_named and trial_id in state.trials.damage:
            raise BadInput(f"{name} cannot be exported: {state.trials.damage[trial_id]}")


def _cells_with_trial(runs: list[CellResult], id_prefix: str) -> list[CellResult]:
    """Find a trial's cells: those without a remedy, if it has any."""
    if len(id_prefix) < SHORTEST_ID_PREFIX:
        return []
    matches = [run for run in runs if run.trial.id.startswith(id_prefix)]
    if len({run.trial.id for run in matches}) > 1:
        raise BadInput(f"{id_prefix} is the start of several trials' ids. Give more of it.")
    return [run for run in matches if run.remedy == "none"] or matches


def _ensure_remedy(run: CellResult, remedy: str) -> None:
    """Fit a remedy on this machine, unless the trial has it."""
    if remedy not in REMEDY_NAMES:
        raise BadInput(f"--remedy {remedy}: choose from {', '.join(REMEDY_NAMES)}.")
    if reason := why_not_applicable(remedy, run.trial.spec):
        raise BadInput(f"The {reason}.")
    if run.has_remedy(remedy):
        return
    if is_chosen_on_validation(remedy) and not run.trial.index.count(run.subset.validated_labels, VAL):
        raise BadInput(
            "A remedy is chosen on validation data, and this trial had none. Under split.folds, only a cell "
            "that names its remedy in the study sets such data aside."
        )
    log.info("Fitting %s on this machine.", remedy)
    try:
        for output in run.outputs:
            # The collection may have moved since the trial ran.
            output.folder.write_inputs(output.trial.spec, output.trial.images())
            fit_remedies(output.folder, remedies_to_fit(remedy, run.trial.spec), Worker())
    except FileNotFoundError as error:
        raise BadInput(
            f"Fitting {remedy} needs the trial's images, and a file is gone ({error}). Put it back, or export "
            "without --remedy or with --remedy logit_adjust, which needs only the stored scores."
        ) from None


def register_export(export: Export, name: str) -> tuple[str, Tracking]:
    """Put an export in the study's MLflow registry. Return its version, and that store."""
    study = export.results.study
    workspace = export.results.plan.workspace.path
    tracking = Tracking.of(study) or Tracking.copy_of(workspace)
    try:
        version = register_model(tracking, study.name, export.folder, name, export.results.collection.id)
    except Exception as error:
        raise BadInput(
            f"The model is exported, but could not be registered as {name} at {tracking}: {error}"
        ) from None
    if tracking.folder and workspace.local:
        log.warning(
            "Note: that registry is inside the workspace. The exported folder also loads with mlflow.pyfunc.load_model."
        )
    return version, tracking
