"""Which machines a cluster file would launch for a study, and the quota that they need."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import yaml

from orchestrator.execution.capacity import ComputeOptions
from orchestrator.execution.ray.autoscaler import ClusterFile, NodeType
from orchestrator.execution.ray.private_api import ask_autoscaler, check_cluster_file
from search_spaces.errors import BadInput
from storage.fs.paths import StoragePath, decode_text
from trainables.worker import Worker


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Machines of one type. `gpus` and `vcpus` are of all of them together."""

    node_type: str
    instance_type: str | None
    is_spot: bool
    machines: int
    gpus: int
    vcpus: int


@dataclass(frozen=True, kw_only=True)
class LaunchPlan:
    """The cluster at its largest, and the fewest vCPUs of workers with which every trial can still run."""

    launches: tuple[Launch, ...]
    least_worker_vcpus: int


def read_cluster_file(path: StoragePath) -> ClusterFile:
    """Read a user's cluster file, as Ray's launcher would."""
    if not path.is_file():
        raise BadInput(f"The cluster file {path} does not exist.")
    try:
        config = yaml.safe_load(decode_text(path.read(), path))
        check_cluster_file(config)
    except BadInput:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise BadInput(
            f"Ray would not accept {path} as a cluster file: {type(error).__name__}: {cause}"
        ) from None
    cluster = ClusterFile.parse(config)
    if not cluster.node_types:
        raise BadInput(f"{path} has no available_node_types, so it does not say what machines it has.")
    for node_type in cluster.node_types:
        if node_type.max_workers and not node_type.resources:
            raise BadInput(f"{path}: give {node_type.name} its resources, such as {{CPU: 8, GPU: 1}}.")
    return cluster


def plan_launches(
    cluster: ClusterFile, options: ComputeOptions, trial_workers: Sequence[int], whole_study: Sequence[int]
) -> LaunchPlan:
    """Put the remaining trials' first requests to Ray's own scheduler, offline. The whole study sets their cores."""
    (head,) = (node_type for node_type in cluster.node_types if node_type.name == cluster.head_type)
    capacity = cluster.capacity([head.resources], options, whole_study)
    largest_trial = capacity.workers_for(max(trial_workers))
    requests = [[capacity.resources(workers)] * workers for workers in capacity.first_wave(trial_workers)]
    machines = Counter(ask_autoscaler(cluster, requests))
    launches = [_describe(node_type, machines[node_type.name]) for node_type in cluster.node_types]
    ((resource, amount),) = capacity.resources(largest_trial).items()
    least_vcpus = [
        _vcpus(node_type) * math.ceil(largest_trial * amount / node_type.resources[resource])
        for node_type in cluster.node_types
        if node_type.max_workers and node_type.resources.get(resource)
    ]
    return LaunchPlan(
        launches=tuple(launch for launch in launches if launch.machines),
        least_worker_vcpus=min(least_vcpus, default=0),
    )


def spans_machines(cluster: ClusterFile, workers: int) -> bool:
    """Say whether the autoscaler would bring several machines for a trial's GPUs."""
    machines = Counter(ask_autoscaler(cluster, [[{"GPU": 1}] * workers]))
    return sum(machines[kind.name] for kind in cluster.node_types if kind.resources.get("GPU")) > 1


def cluster_worker(cluster: ClusterFile) -> Worker | None:
    """Describe one of a cluster's GPUs with its share of cores, if it has any."""
    kinds = [kind.resources for kind in cluster.node_types if kind.resources.get("GPU")]
    cores = [int(kind.get("CPU", 0) // kind["GPU"]) for kind in kinds]
    return Worker(torch.device("cuda"), threads=max(1, min(cores))) if cores else None


def _describe(node_type: NodeType, machines: int) -> Launch:
    return Launch(
        node_type=node_type.name,
        instance_type=node_type.instance_type,
        is_spot=node_type.is_spot,
        machines=machines,
        gpus=machines * int(node_type.resources.get("GPU", 0)),
        vcpus=machines * _vcpus(node_type),
    )


def _vcpus(node_type: NodeType) -> int:
    """Go by EC2's naming where it applies, since a head is declared to have no CPU."""
    if size := re.search(r"\.(\d*)xlarge$", node_type.instance_type or ""):
        return 4 * int(size[1] or 1)
    return int(node_type.resources.get("CPU", 0))
