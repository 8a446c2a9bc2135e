"""What each experiment will cost: its trials, the images that they put through a network, and its hours."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator.planning.cells import Trial, distinct_trials
from orchestrator.planning.state import StudyState
from orchestrator.planning.timing import TrialTimes, images_through_network

# What every run spends on imports, on Ray and on the report, and what each trial does on its files and on MLflow.
STARTING_SECONDS = 40
SECONDS_PER_TRIAL = 1.0


@dataclass(frozen=True, kw_only=True)
class ExperimentCost:
    """`images` and `hours` are upper bounds: a trial that stops early needs less."""

    trials: int
    images: int
    hours: float | None  # on this machine, if it was timed
    gpu_hours: float | None  # on a cluster, if one was given


def costs_by_experiment(
    state: StudyState, here: TrialTimes | None, on_gpu: TrialTimes | None
) -> dict[str, ExperimentCost]:
    """Count each remaining trial, and each image's features, for the first experiment that needs them."""
    counted: set[str] = set()
    costs = {}
    needed = defaultdict(list)
    for key, pending in state.pending().items():
        needed[state.plan.study.points[key.point].experiment].append(pending)
    for experiment in state.plan.study.experiments:
        trials = [trial for trial in distinct_trials(needed[experiment]) if trial.id not in counted]
        counted |= {trial.id for trial in trials if trial.id}
        costs[experiment] = ExperimentCost(
            trials=len(trials),
            images=sum(map(images_through_network, trials)),
            hours=_hours(here, trials),
            gpu_hours=_hours(on_gpu, trials),
        )
    return costs


def _hours(times: TrialTimes | None, trials: list[Trial]) -> float | None:
    return (times.seconds(trials) + SECONDS_PER_TRIAL * len(trials)) / 3600 if times else None


def hours_in_all(costs: Mapping[str, ExperimentCost], on_gpu: bool = False) -> float:
    """Add up the experiments, and the start of a run."""
    hours = [cost.gpu_hours if on_gpu else cost.hours for cost in costs.values()]
    return sum(filter(None, hours)) + STARTING_SECONDS / 3600
