"""Longtail from a notebook or a script. Bad input raises `BadInput`."""

from os import PathLike

import pandas as pd

from orchestrator.capacity import ResourceLimits
from orchestrator.loading import load_study
from orchestrator.planning import Plan
from orchestrator.reports.measured import measure
from orchestrator.reports.rows import results_table
from orchestrator.running import Outcome, run_study
from search_spaces.config.study import Study
from search_spaces.errors import BadInput

__all__ = ["BadInput", "load_study", "plan", "results", "run"]
StudyLike = Study | str | PathLike[str]


def _loaded(study: StudyLike) -> Study:
    return study if isinstance(study, Study) else load_study(study)


def plan(study: StudyLike, *, annotations_only: bool = False) -> pd.DataFrame:
    """Return a row for each cell, with its settings, its trial and its status. Starts no Ray."""
    cells = Plan(_loaded(study), annotations_only).to_json()["cells"]
    return pd.DataFrame(
        [{key: cell[key] for key in cell if key != "settings"} | cell["settings"] for cell in cells]
    )


def run(
    study: StudyLike,
    *,
    address: str | None = None,
    max_hours: float | None = None,
    max_gpus: int | None = None,
    trials_per_gpu: int = 1,
    device: str = "auto",
    cuda_graphs: bool = False,
) -> Outcome:
    """Run what is missing and write the report. If this process has called `ray.init`, that Ray is used."""
    if (
        device not in ("auto", "gpu", "cpu")
        or trials_per_gpu < 1
        or (max_gpus or 0) < 0
        or (max_hours or 0) < 0
    ):
        raise BadInput(
            "device is auto, gpu or cpu; trials_per_gpu is at least 1; max_gpus and max_hours at least 0."
        )
    return run_study(
        _loaded(study), address, max_hours, ResourceLimits(max_gpus, trials_per_gpu, device, cuda_graphs)
    )


def results(study: StudyLike) -> pd.DataFrame:
    """Return the rows of `results.csv`: one for each cell that has finished."""
    return results_table(measure(Plan(_loaded(study))))
