"""Longtail from a notebook or a script. Bad input raises `BadInput`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from os import PathLike

import pandas as pd

from orchestrator.analysis.result_tables import results_table
from orchestrator.analysis.study_results import read_results
from orchestrator.execution.capacity import DEFAULT_MAX_WAIT, ResourceLimits
from orchestrator.execution.runner import RunOptions
from orchestrator.logs import log_to_terminal
from orchestrator.planning.loading import Overrides, load_study
from orchestrator.planning.plan import make_plan
from orchestrator.planning.state import StudyState
from orchestrator.workflows.fit import FitOutcome, fit_model
from orchestrator.workflows.pile import find_pile
from orchestrator.workflows.predict import TriageOptions, predict_options
from orchestrator.workflows.predictor import Predictor
from orchestrator.workflows.report import Outcome
from orchestrator.workflows.run import run_study
from orchestrator.workflows.tuning import Sweep, open_sweep
from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from trainables.inference.model_folder import open_model

__all__ = ["BadInput", "fit", "load_study", "plan", "predict", "results", "run", "sweep"]
StudyLike = Study | str | PathLike[str]

log_to_terminal()


def _loaded(study: StudyLike) -> Study:
    return study if isinstance(study, Study) else load_study(study)


def fit(
    collection: str | PathLike[str],
    output: str | PathLike[str],
    *,
    model: str | PathLike[str] | None = None,
    minutes: float | None = None,
    workspace: str | PathLike[str] | None = None,
    overrides: Overrides = None,
    address: str | None = None,
    force: bool = False,
) -> FitOutcome:
    """Make the best model of a collection, as `longtail fit` does. `overrides` are as for `--set`."""
    return fit_model(
        str(collection),
        str(output),
        model=None if model is None else str(model),
        minutes=minutes,
        workspace=None if workspace is None else str(workspace),
        overrides=overrides,
        address=address,
        force=force,
    )


def predict(
    model: str | PathLike[str],
    *images: str | PathLike[str],
    top: int = 3,
    detections: str | PathLike[str] | None = None,
    bursts: bool = False,
    triage: bool = False,
    classes: str | PathLike[str] | None = None,
    frequencies: str | PathLike[str] | None = None,
    overrides: Overrides = None,
) -> pd.DataFrame:
    """Return the rows that `longtail predict` writes, for images, folders or annotation files."""
    options = predict_options(overrides, None if detections is None else str(detections))
    pile = find_pile([str(image) for image in images], options, with_bursts=bursts)
    loaded = open_model(str(model))
    files = [None if file is None else str(file) for file in (classes, frequencies)]
    predictor = Predictor(loaded, pile, top, bursts, TriageOptions(triage, *files).open(str(model), loaded))
    return predictor.table(list(predictor.predictions()))


def plan(study: StudyLike, *, annotations_only: bool = False) -> pd.DataFrame:
    """Return a row for each cell, with its settings, its trial and its status. Starts no Ray."""
    rows = []
    state = StudyState(make_plan(_loaded(study), annotations_only, may_be_offline=True))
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
) -> Outcome:
    """Run what is missing and write the report. If this process has called `ray.init`, that Ray is used."""
    limits = ResourceLimits(
        max_gpus=max_gpus,
        trials_per_gpu=trials_per_gpu,
        device=device,
        cuda_graphs=cuda_graphs,
        max_wait=max_wait,
    )
    options = RunOptions(
        in_process=in_process, address=address, only=_names(only), max_hours=max_hours, limits=limits
    )
    return run_study(_loaded(study), options)


def sweep(
    study: StudyLike,
    *,
    address: str | None = None,
    trials_per_gpu: int = 1,
    device: str = "auto",
    only: str | Sequence[str] = (),
) -> AbstractContextManager[Sweep]:
    """Give a `with` block the `trainable` and the `param_space` of a study's missing trials, for a `tune.Tuner`."""
    limits = ResourceLimits(trials_per_gpu=trials_per_gpu, device=device)
    return open_sweep(_loaded(study), RunOptions(address=address, only=_names(only), limits=limits))


def _names(experiments: str | Sequence[str]) -> tuple[str, ...]:
    return (experiments,) if isinstance(experiments, str) else tuple(experiments or ())


def results(study: StudyLike) -> pd.DataFrame:
    """Return the rows of `results.csv`: one for each cell that has finished. The workspace alone is enough."""
    return results_table(read_results(_loaded(study)).cells)
