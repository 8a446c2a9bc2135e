"""Looking the cluster over before any trial starts."""

from collections.abc import Sequence
from typing import Any

import ray

from orchestrator.execution.capacity import Capacity, ResourceLimits, decide_capacity
from orchestrator.execution.ray.autoscaler import inspect_head_node
from orchestrator.execution.ray.session import on_node
from orchestrator.execution.ray.workers import can_see
from orchestrator.planning.plan import Plan
from search_spaces.errors import BadInput
from storage.fs.lock import LOCK_FILE
from storage.fs.paths import StoragePath

ON_HEAD_NODE = {"node:__internal_head__": 0.001}
PROBE_SECONDS = 120


def survey_cluster(
    plan: Plan, limits: ResourceLimits, trial_workers: Sequence[int], joined: bool
) -> Capacity:
    """Find what the cluster offers, and refuse a run that its nodes could not do."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    resources = [node["Resources"] for node in nodes]
    has_gpu = any(node.get("GPU") for node in resources)
    if not joined:
        if limits.device == "gpu" and not has_gpu:
            raise BadInput("--device gpu: this machine has no GPU that Ray can see.")
        return decide_capacity(resources, 0, limits, trial_workers)
    head = ray.get(ray.remote(inspect_head_node).options(num_cpus=0, resources=ON_HEAD_NODE).remote())
    if head.is_kuberay and not has_gpu and limits.device == "auto":
        raise BadInput(
            "No GPU is up, and KubeRay does not tell whether one can come. Add --device gpu or --device cpu."
        )
    capacity = decide_capacity(resources, head.gpus_to_come, limits, trial_workers)
    first_image = plan.collection.root / plan.collection.table["image"].iloc[0]
    _check_nodes_see("workspace", plan.workspace.path / LOCK_FILE, nodes, capacity)
    _check_nodes_see("collection", first_image, nodes, capacity)
    return capacity


def _check_nodes_see(what: str, file: StoragePath, nodes: list[dict[str, Any]], capacity: Capacity) -> None:
    if capacity.waits_for_gpus and file.local and len(nodes) == 1:
        raise BadInput(
            f"The {what} is on this node's own disk, where the workers that are still to come cannot see it. "
            "Put it in a bucket. If this is a shared disk, keep one worker up so that it can be checked."
        )
    probes = [on_node(node, can_see).remote(file) for node in nodes]
    for node, probe in zip(nodes, probes, strict=True):
        if _answer_of(probe) is False:
            raise BadInput(
                f"The node {node['NodeManagerAddress']} cannot see the {what} ({file.parent}). "
                "Put it in a bucket that every node may read, or on a disk that they all share."
            )


def _answer_of(probe: "ray.ObjectRef") -> bool | None:
    try:
        return bool(ray.get(probe, timeout=PROBE_SECONDS))
    except ray.exceptions.RayTaskError as error:
        raise BadInput(
            f"A node cannot run Longtail: {error.cause}. Install its dependencies on every node."
        ) from None
    except ray.exceptions.RayError:  # a node that is slow to answer, or a spot node that went away just now
        return None
