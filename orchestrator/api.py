"""Longtail from a notebook or a script. Bad input raises `BadInput`."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any

import pandas as pd

from orchestrator.analysis.results.study_results import read_results
from orchestrator.execution.capacity import DEFAULT_MAX_WAIT, ComputeOptions, deadline_in
from orchestrator.execution.machines import Machines
from orchestrator.logs import log_to_terminal
from orchestrator.planning import loading
from orchestrator.planning.dataframes import CollectionLike, checked_path, study_of_dict, write_manifest
from orchestrator.planning.loading import Overrides
from orchestrator.prediction.loaded_model import LoadedModel, checked_images, paths_among
from orchestrator.prediction.predictor import Predictor, TriageOptions
from orchestrator.prediction.unlabelled import find_unlabelled_images, reading_options
from orchestrator.report.comparison_table import as_numbers
from orchestrator.report.tables import results_table
from orchestrator.workflows.audit import audit_collection as audit
from orchestrator.workflows.evaluate import Evaluation, evaluate_model
from orchestrator.workflows.export import (
    choose_cell,
    export_again,
    export_model,
    register_export,
    results_with,
)
from orchestrator.workflows.fit import fit_model as fit
from orchestrator.workflows.predict import open_scorer
from orchestrator.workflows.report import Outcome
from orchestrator.workflows.review import review_predictions as review
from orchestrator.workflows.run import plan_without_running, run_study
from orchestrator.workflows.select import select_images as select
from orchestrator.workflows.stop import stop_trials
from orchestrator.workflows.sweep import Sweep, open_sweep
from orchestrator.workflows.table import compare_studies, write_table
from orchestrator.workflows.tally import tally_predictions as tally
from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from storage.fs.paths import AnyPath, StoragePath
from trainables.inference.model import TrainedModel

__all__ = [
    "BadInput",
    "audit",
    "evaluate",
    "export",
    "fit",
    "load_model",
    "load_study",
    "plan",
    "predict",
    "results",
    "review",
    "run",
    "scores",
    "select",
    "stop",
    "sweep",
    "table",
    "tally",
]
StudyLike = Study | AnyPath | Mapping[str, Any]

log_to_terminal()


def load_study(
    path: AnyPath | Mapping[str, Any], workspace: AnyPath | None = None, overrides: Overrides = None
) -> Study:
    """Check a study: a file, or a dict with the same keys. `overrides` are as for `--set`."""
    if isinstance(path, Mapping):
        return study_of_dict(path, workspace, overrides)
    if not isinstance(path, str | os.PathLike):
        raise BadInput(f"A study is a path or a dict, not {type(path).__name__}.")
    return loading.load_study(path, workspace, overrides)


def _loaded(study: StudyLike) -> Study:
    return study if isinstance(study, Study) else load_study(study)


def load_model(folder: AnyPath, *, device: str = "auto") -> LoadedModel:
    """Load a model once, to ask it about many images."""
    return LoadedModel(TrainedModel(os.fspath(folder)), Machines(ComputeOptions(device=device)).worker_here())


def predict(
    model: AnyPath,
    *images: Any,
    top: int = 3,
    detections: AnyPath | None = None,
    bursts: bool = False,
    triage: bool = False,
    classes: AnyPath | None = None,
    frequencies: AnyPath | None = None,
    full_decode: bool = False,
    workspace: AnyPath | None = None,
    overrides: Overrides = None,
    address: str | None = None,
    device: str = "auto",
    max_wait: float = DEFAULT_MAX_WAIT,
) -> pd.DataFrame:
    """Return the rows that `longtail predict` writes, for images in any form, folders or annotation files."""
    listed = checked_images(images[0] if len(images) == 1 else images)
    paths = paths_among(listed)
    scorer = open_scorer(
        model,
        Machines(ComputeOptions(address=address, device=device, max_wait=max_wait)),
        workspace,
        full_decode,
    )
    if len(paths) < len(listed):
        if detections or bursts or workspace or overrides or address:
            raise BadInput("detections, bursts, workspace, overrides and address are for images in files.")
        loaded = LoadedModel(scorer.model, scorer.machines.worker_here())
        return loaded.predict(listed, triage, top=top, classes=classes, frequencies=frequencies)
    unlabelled = find_unlabelled_images(paths, reading_options(overrides, detections), needs_bursts=bursts)
    rules = TriageOptions(triage, classes, frequencies).open(scorer.model)
    return Predictor(scorer, unlabelled, top, bursts, rules).whole_table()


def evaluate(
    model: AnyPath,
    collection: CollectionLike,
    *,
    output: AnyPath | None = None,
    resize: int | None = None,
    crop: int | None = None,
    part: str | None = None,
    triage: bool = False,
    overrides: Overrides = None,
    workspace: AnyPath | None = None,
    address: str | None = None,
    device: str = "auto",
    max_wait: float = DEFAULT_MAX_WAIT,
    force: bool = False,
) -> Evaluation:
    """Measure a model on a collection, over all classes and in each."""
    scorer = open_scorer(
        model, Machines(ComputeOptions(address=address, device=device, max_wait=max_wait)), workspace
    )
    with tempfile.TemporaryDirectory() as temporary:
        if isinstance(collection, pd.DataFrame):
            collection = write_manifest(collection, StoragePath(temporary))
        source = loading.load_options(os.fspath(checked_path(collection)), overrides).collection
        file = os.fspath(output) if output else None
        return evaluate_model(scorer, source, resize, crop, part, triage, file, force)


def export(
    study: StudyLike,
    trial: str | None = None,
    *,
    output: AnyPath,
    remedy: str | None = None,
    register: str | None = None,
    onnx: bool = False,
    force: bool = False,
) -> str:
    """Export a trial or an experiment's best cell, and return the folder. With no trial, `study` is a model folder."""
    if trial is None:
        if remedy or register or not isinstance(study, str | os.PathLike):
            raise BadInput("Name the trial or the experiment to export. A model folder takes only onnx.")
        return export_again(os.fspath(study), os.fspath(output), onnx, force).url
    exported = export_model(_loaded(study), trial, os.fspath(output), remedy, onnx, force)
    if register:
        register_export(exported, register)
    return exported.folder.url


def scores(study: StudyLike, trial: str) -> pd.DataFrame:
    """Return a row for each test `image` and its `label`, and a column of uncalibrated scores for each class."""
    study_results = results_with(read_results(_loaded(study)), trial)
    cell = choose_cell(study_results, trial)
    if not cell.is_measured:
        raise BadInput(f"{trial} has no test images.")
    tested = study_results.collection.table.iloc[cell.test_rows][["image", "label"]].astype(str)
    return pd.DataFrame(cell.scores()[:], pd.MultiIndex.from_frame(tested), cell.classes)


def plan(study: StudyLike, *, annotations_only: bool = False) -> pd.DataFrame:
    """Return a row for each cell, with its settings, its trial and its status. Starts no Ray."""
    rows = []
    state = plan_without_running(_loaded(study), annotations_only)
    state.find_damage(with_models=True)
    for cell in state.to_record().cells:
        row = asdict(cell)
        settings = row.pop("settings")
        rows.append(row | settings)
    return pd.DataFrame(rows)


def run(
    study: StudyLike,
    *,
    address: str | None = None,
    max_hours: float | None = None,
    max_gpus: int | None = None,
    trials_per_gpu: int = 1,
    device: str = "auto",
    cuda_graphs: bool = False,
    in_process: bool = False,
    only: str | Sequence[str] = (),
    max_wait: float = DEFAULT_MAX_WAIT,
    stall_minutes: float | None = None,
    threads: int | None = None,
    resplit: bool = False,
    callbacks: Sequence[Any] = (),
) -> Outcome:
    """Run what is missing and write the report. `callbacks` are Tune's, such as its loggers.

    If this process has called `ray.init`, that Ray is used.
    """
    options = ComputeOptions(
        address=address,
        in_process=in_process,
        only=_names(only),
        deadline=deadline_in(max_hours),
        callbacks=tuple(callbacks),
        max_gpus=max_gpus,
        trials_per_gpu=trials_per_gpu,
        device=device,
        cuda_graphs=cuda_graphs,
        max_wait=max_wait,
        stall_minutes=stall_minutes,
        threads=threads,
    )
    return run_study(_loaded(study), options, resplit)


def stop(study: StudyLike, *trials: str) -> list[str]:
    """Have some trials of a running study pause, by their ids or experiments. Return the ids of those that will."""
    return list(stop_trials(_loaded(study), trials))


def sweep(
    study: StudyLike,
    *,
    address: str | None = None,
    trials_per_gpu: int = 1,
    device: str = "auto",
    only: str | Sequence[str] = (),
) -> AbstractContextManager[Sweep]:
    """Give a `with` block the `trainable` and the `param_space` of a study's missing trials, for a `tune.Tuner`."""
    options = ComputeOptions(address=address, only=_names(only), trials_per_gpu=trials_per_gpu, device=device)
    return open_sweep(_loaded(study), options)


def _names(experiments: str | Sequence[str]) -> tuple[str, ...]:
    return (experiments,) if isinstance(experiments, str) else tuple(experiments or ())


def results(study: StudyLike) -> pd.DataFrame:
    """Return the rows of `results.csv`: one for each cell that has finished. The workspace alone is enough."""
    return results_table(read_results(_loaded(study)).reported_cells)


def table(
    *studies: StudyLike,
    rows: str | Sequence[str] = (),
    columns: str | Sequence[str] = (),
    baseline: object = None,
    metrics: str | Sequence[str] = (),
    where: Mapping[str, object] | None = None,
    output: AnyPath | None = None,
    force: bool = False,
) -> pd.DataFrame:
    """Return the numbers of `longtail table`, a row for each of its places. `output` also writes the table."""
    loaded = [_loaded(study) for study in studies]
    comparison = compare_studies(loaded, rows, columns, baseline=baseline, metrics=metrics, where=where)
    if output:
        write_table(comparison, output, force)
    return as_numbers(comparison)
