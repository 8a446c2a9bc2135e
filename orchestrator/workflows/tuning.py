"""Handing a study's trials to a user's own Ray Tune Tuner."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from orchestrator.analysis.study_results import StudyResults
from orchestrator.execution.proposals import propose
from orchestrator.execution.runner import Runner, RunOptions
from orchestrator.planning.cells import Trial, trials_of
from orchestrator.planning.plan import make_plan
from orchestrator.planning.state import StudyState
from orchestrator.workflows.report import Outcome, conclude, open_recorder
from orchestrator.workflows.run import (
    check_before_running,
    check_some_cell_can_run,
    holding_workspace,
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
def open_sweep(study: Study, options: RunOptions) -> Iterator[Sweep]:
    """Lock the workspace and prepare the trials. Afterwards, fit their remedies and write the report."""
    check_before_running(study, options)
    with holding_workspace(study.workspace) as (workspace, lock_lost):
        state = StudyState(make_plan(study))
        check_some_cell_can_run(state, options.only)
        recorder = open_recorder(study, workspace)
        runner = Runner(state, options, options.deadline_from_now(), lock_lost)
        record_run(state, runner)
        trials = _trials_to_run(state, options.only)
        if not trials:
            raise BadInput("Every trial of this study has a result, so a Tuner would have nothing to run.")
        for trial, _ in trials:
            folder = workspace.trial(trial.id)
            folder.reopen()
            folder.write_inputs(trial.spec, trial.images())
        with runner.handing_over([trial for trial, _ in trials]) as capacity:
            # This imports Ray, which must come after the runner has set its environment.
            from orchestrator.execution.ray.trainable import param_space, with_resources

            sweep = Sweep(
                trainable=with_resources(capacity.resources()), param_space=param_space(workspace, trials)
            )
            yield sweep
        workspace.write_latest_run(state.to_record())
        sweep.outcome = conclude(StudyResults(state), recorder, only=options.only)


def _trials_to_run(state: StudyState, only: tuple[str, ...]) -> list[tuple[Trial, str | None]]:
    """List the trials without a result, each with its search. A search proposes all its candidates at once."""
    cells = [cell for cell in state.runnable(only) if not state.result(cell)]
    trials: dict[str, tuple[Trial, str | None]] = {trial.id: (trial, None) for trial in trials_of(cells)}
    for search in state.searches(only):
        while search.to_propose:
            state.write_search(search.id, propose(search))
        for trial in trials_of(candidate for candidate in search.candidates if not search.result(candidate)):
            trials.setdefault(trial.id, (trial, search.id))
    return list(trials.values())
