"""Handing a study's trials to a user's own Ray Tune Tuner."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.execution.capacity import ComputeOptions
from orchestrator.execution.runner import Runner
from orchestrator.planning.state import StudyState
from orchestrator.workflows.report import Outcome, conclude, open_recorder
from orchestrator.workflows.run import (
    check_before_running,
    check_some_cell_can_run,
    holding_workspace,
    plan_to_run,
    record_end_of_run,
    record_run,
)
from search_spaces.config.study import Study
from search_spaces.errors import BadInput


@dataclass(kw_only=True)
class Sweep:
    """The first two arguments of a `tune.Tuner`. `outcome` is set when the `with` block has ended."""

    trainable: Any
    param_space: dict[str, Any]
    outcome: Outcome | None = None


@contextmanager
def open_sweep(study: Study, options: ComputeOptions) -> Iterator[Sweep]:
    """Lock the workspace and prepare the trials. Afterwards, fit their remedies and write the report."""
    check_before_running(study, options)
    with holding_workspace(study) as (folder, lock_lost):
        state = plan_to_run(study, options)
        check_some_cell_can_run(state.only(options.only))
        recorder = open_recorder(study, folder)
        runner = Runner(state, options, lock_lost)
        record_run(state, runner)
        if not state.only(options.only).remaining_trials():
            raise BadInput("Every trial of this study has a result, so a Tuner would have nothing to run.")
        with runner.handing_over() as jobs:
            folder.write_last_run(state.to_record())  # with the candidates that were just proposed
            # This imports Ray, which must come after the runner has set its environment.
            from orchestrator.execution.ray.trainable import param_space, trainable

            sweep = Sweep(trainable=trainable(), param_space=param_space(jobs))
            yield sweep
        state = StudyState(state.plan)
        record_end_of_run(state)
        sweep.outcome = conclude(StudyResults(state), recorder, only=options.only)
