"""`longtail plan`: cells, shared trials and costs."""

import json
import logging
from collections import Counter
from dataclasses import asdict, replace
from functools import partial

from orchestrator.cli.status import show_reasons
from orchestrator.execution.capacity import ComputeOptions
from orchestrator.execution.ray.launches import (
    LaunchPlan,
    cluster_worker,
    plan_launches,
    read_cluster_file,
    spans_machines,
)
from orchestrator.execution.runner import workers_sharing_cores
from orchestrator.planning.cells import backbones_of
from orchestrator.planning.changes import PlanChanges
from orchestrator.planning.costs import Costs, estimate_costs
from orchestrator.planning.related import settings_for_related_search
from orchestrator.planning.scaling import scaling_warnings
from orchestrator.planning.state import StudyState
from orchestrator.planning.timing import ExperimentCost, TrialTimes, costs_by_experiment, hours_in_all
from orchestrator.terminal import format_duration, show, show_table
from orchestrator.workflows.run import plan_without_running
from search_spaces.config.study import Study
from search_spaces.errors import BadInput
from search_spaces.wording import counted
from storage.fs.paths import StoragePath, resolve_path
from storage.tracking.store import Tracking
from storage.workspace.records import RunRecord
from trainables.backbones.libraries import open_backbone
from trainables.backbones.sources import Unreachable
from trainables.timing import GPU_FLOPS
from trainables.worker import Worker

log = logging.getLogger("longtail.planning")


def show_plan(
    study: Study,
    annotations_only: bool,
    as_json: bool,
    cluster_file: str | None,
    options: ComputeOptions,
    resplit: bool = False,
) -> None:
    """Print the plan. If no cell can run, that is bad input."""
    cluster = read_cluster_file(StoragePath(resolve_path(cluster_file))) if cluster_file else None
    state = plan_without_running(study, annotations_only, resplit)
    for damage in state.find_damage(with_models=True).values():
        log.warning("Note: %s", damage)
    record = state.to_record()
    if not annotations_only:
        _check_what_run_checks(state)
    changes = PlanChanges(state)
    if not (as_json or annotations_only):
        for sentence in changes.sentences():
            show(sentence)
    costs = estimate_costs(state, changes.reuse)
    here = None if annotations_only else TrialTimes(state, Worker())
    worker = cluster_worker(cluster) if cluster and not annotations_only else None
    by_experiment = costs_by_experiment(
        state, here, TrialTimes(state, worker, is_timed=False) if worker else None, changes.reuse
    )
    if costs.trials and here:
        costs = replace(costs, seconds_here=3600 * hours_in_all(by_experiment))
    trial_workers = [trial.workers for trial in state.remaining_trials()]
    launches = None
    if cluster and trial_workers:
        launches = plan_launches(cluster, options, trial_workers, workers_sharing_cores(state.plan))
    on_cluster = partial(spans_machines, cluster) if cluster else None
    warnings = [*state.plan.warnings, *scaling_warnings(state.possible_trials(), on_cluster)]
    collection = state.plan.collection
    if collection.awaits_features and not collection.earlier and settings_for_related_search(study):
        warnings.append(
            "The first run looks for related images in the backbone's features. If it finds any, the split and the "
            "trials' ids will differ from these."
        )
    for warning in warnings:
        log.warning("Note: %s", warning)
    if as_json:
        answer = {**asdict(record), "remaining": asdict(costs), "warnings": warnings, **changes.as_json()}
        answer["costs"] = {name: asdict(cost) for name, cost in by_experiment.items()}
        show(json.dumps(answer | {"cluster": asdict(launches)} if launches else answer))
    else:
        _show_cells(record)
        _show_costs(costs, by_experiment)
        if launches:
            _show_launches(launches)
    if all(cell.status == "short" for cell in record.cells):
        raise BadInput(f"No cell can run. The first is short: {record.cells[0].reason}")


def _check_what_run_checks(state: StudyState) -> None:
    """Refuse weights that do not fit, and a tracking server that rejects us. A study may be planned offline."""
    study = state.plan.study
    for backbone in backbones_of(
        trial for trial in state.possible_trials() if not trial.spec.model.starting_trial
    ):
        try:
            open_backbone(backbone).check_weights(state.workspace.cache)
        except Unreachable as problem:
            log.warning("Note: `longtail run` would stop here. %s", problem)
    tracking = Tracking.of(study)
    if tracking:
        tracking.check_access(study.name)


def _show_cells(record: RunRecord) -> None:
    first_cell_with: dict[str, int] = {}
    rows = []
    for number, cell in enumerate(record.cells, start=1):
        trial = cell.trial
        if trial in first_cell_with:
            trial = f"same as {first_cell_with[trial]}"
        elif trial:
            first_cell_with[trial] = number
        rows.append(
            [number, cell.experiment, cell.at, cell.seed, cell.classes, cell.train_images, trial, cell.status]
        )
    show_table(["cell", "experiment", "grid", "seed", "classes", "images", "trial", "status"], rows)
    show_reasons(record.cells)
    counts = Counter(cell.status for cell in record.cells)
    statuses = ", ".join(f"{count:,} {status}" for status, count in counts.items())
    show(f"\n{counted(len(record.cells), 'cell')} ({statuses}) in {counted(record.trials, 'trial')}.")


def _show_costs(costs: Costs, by_experiment: dict[str, ExperimentCost]) -> None:
    if not costs.trials:
        return
    rows = [
        [
            name,
            cost.trials,
            cost.images,
            cost.reused_epochs or None,
            *(hours and f"{hours:,.2f}" for hours in (cost.hours, cost.gpu_hours)),
        ]
        for name, cost in by_experiment.items()
        if cost.trials
    ]
    show()
    show_table(["experiment", "trials", "images", "epochs reused", "hours here", "GPU-hours"], rows)
    show()
    show(
        f"Still to run, with search candidates: {counted(costs.trials, 'trial')}, "
        f"{costs.images_per_epoch:,} images per epoch of all fine-tunes together."
    )
    state = (
        f", of which {costs.state_bytes / 1e9:,.1f} GB let trials go on later"
        if costs.state_bytes >= 5e7
        else ""
    )
    show(f"Disk: up to about {costs.disk_bytes / 1e9:,.1f} GB{state}.")
    about = f"By the times of finished trials: about {format_duration(costs.seconds)} if run one at a time"
    if costs.timed == costs.trials:
        show(f"{about}.")
    elif costs.timed:
        show(f"{about} for {costs.timed:,} of them; the others have no timings to go by.")
    if costs.seconds_here is not None:
        show(
            f"On this machine: about {format_duration(costs.seconds_here)}, by a few timed steps. "
            "It is less if trials stop early."
        )
    if any(cost.gpu_hours for cost in by_experiment.values()):
        show(
            f"On the cluster: about {hours_in_all(by_experiment, on_gpu=True):,.1f} GPU-hours if no trial stops early. "
            f"That counts each network's arithmetic, assumes {GPU_FLOPS / 1e12:g} TFLOP/s, and times decoding here. "
            "No GPU was timed."
        )


def _show_launches(plan: LaunchPlan) -> None:
    show("\nAt its largest, the cluster would have:")
    rows = []
    quotas: Counter[str] = Counter()
    for launch in plan.launches:
        market = "spot" if launch.is_spot else "on-demand"
        rows.append(
            [launch.node_type, launch.instance_type, market, launch.machines, launch.gpus, launch.vcpus]
        )
        family = (launch.instance_type or launch.node_type).partition(".")[0]
        quotas[f"{market} {family}"] += launch.vcpus
    show_table(["node type", "instance", "market", "machines", "GPUs", "vCPUs"], rows)
    needs = [f"{vcpus:,} vCPUs of {kind}" for kind, vcpus in quotas.items() if vcpus]
    show(f"Quota: {', and '.join(needs)} instances.")
    show(
        f"With less it takes longer. With under {plan.least_worker_vcpus:,} vCPUs of workers, it cannot finish."
    )
