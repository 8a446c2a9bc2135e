"""`longtail init --hours`: the largest study that fits into a time."""

from collections.abc import Callable

import torch

from orchestrator.execution.ray.launches import cluster_worker, read_cluster_file
from orchestrator.planning.collection import apply_split
from orchestrator.planning.inputs import InputResolver
from orchestrator.planning.kept_split import earlier_split
from orchestrator.planning.loading import study_of_text
from orchestrator.planning.plan import plan_on
from orchestrator.planning.state import StudyState
from orchestrator.planning.timing import TrialTimes, costs_by_experiment, hours_in_all
from orchestrator.terminal import format_duration, show
from search_spaces.errors import BadInput
from search_spaces.templates.sizes import (
    Scale,
    scales_to_try,
)
from search_spaces.wording import counted
from storage.collection.loading import Collection
from storage.fs.paths import StoragePath, resolve_path
from storage.workspace.records import ResolvedInputs
from storage.workspace.study_folder import StudyFolder
from trainables.timing import Speeds
from trainables.worker import Worker


def largest_that_fits(
    text_at: Callable[[Scale], str],
    collection: Collection,
    file: StoragePath,
    for_cpu: bool,
    hours: float,
    cluster_file: str | None,
) -> str:
    """Plan ever smaller studies until one would end in time, even if none of its trials stops early."""
    cluster = read_cluster_file(StoragePath(resolve_path(cluster_file))) if cluster_file else None
    worker = cluster_worker(cluster) if cluster else Worker()
    if worker is None:
        raise BadInput(
            f"{cluster_file} has no GPUs, and the speed of its cores is not known. Run init on one of them."
        )
    gpus = (
        cluster.gpus()
        if cluster
        else max(1, torch.cuda.device_count() if worker.device.type == "cuda" else 0)
    )
    speeds: dict[str, Speeds] = {}
    split_collection = None
    for scale in scales_to_try(for_cpu, has_gpu=worker.device.type == "cuda"):
        text = text_at(scale)
        study = study_of_text(text, file)
        split_collection = split_collection or apply_split(collection, study.split, earlier_split(study))
        inputs = InputResolver(study.folder, ResolvedInputs(), pixel_range=collection.pixel_range)
        state = StudyState(plan_on(split_collection, study, StudyFolder.of(study), inputs))
        costs = costs_by_experiment(state, TrialTimes(state, worker, cluster is None, speeds), None)
        needed = hours_in_all(costs) / gpus
        if needed <= hours:
            where = (
                f"{cluster_file}'s {counted(gpus, 'GPU')}, at an assumed speed" if cluster else "this machine"
            )
            show(f"It should take up to about {format_duration(3600 * needed)} on {where}.")
            return text
    raise BadInput(f"--hours {hours:g} is too little: the smallest study needs about {needed:.2f}.")
