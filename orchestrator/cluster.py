"""Looking the cluster over before any trial starts."""

from collections.abc import Sequence

import ray

from orchestrator.capacity import Capacity, ResourceLimits, autoscaler_gpus, decide, describe_head
from orchestrator.local_ray import on_node
from orchestrator.planning import Plan
from orchestrator.tasks import can_see
from search_spaces.errors import BadInput

ON_HEAD = {"node:__internal_head__": 0.001}


def survey(plan: Plan, spending: ResourceLimits, workers: Sequence[int], joined: bool) -> Capacity:
    """Find what the cluster offers, and refuse a run that its nodes could not do."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    resources = [node["Resources"] for node in nodes]
    up = any(one.get("GPU") for one in resources)
    if not joined:
        if spending.device == "gpu" and not up:
            raise BadInput("--device gpu: this machine has no GPU that Ray can see.")
        return decide(resources, 0, spending, workers)
    config, kuberay = ray.get(ray.remote(describe_head).options(num_cpus=0, resources=ON_HEAD).remote())
    if kuberay and not up and spending.device == "auto":
        raise BadInput(
            "No GPU is up, and KubeRay does not tell whether one can come. Add --device gpu or --device cpu."
        )
    capacity = decide(resources, autoscaler_gpus(config), spending, workers)
    shared = {
        "workspace": plan.workspace.place / "lock.json",
        "collection": plan.collection.root / plan.pool.table["image"].iloc[0],
    }
    for what, place in shared.items():
        if capacity.gpus_to_come and place.local and len(nodes) == 1:
            raise BadInput(
                f"The {what} is on this node's own disk, where the workers that are still to come cannot see it. "
                "Put it in a bucket. If this is a shared disk, keep one worker up so that it can be checked."
            )
        probes = [on_node(node, can_see).remote(place) for node in nodes]
        for node, probe in zip(nodes, probes, strict=True):
            if ray.wait([probe], timeout=120)[0] and _answer(probe) is False:
                raise BadInput(
                    f"The node {node['NodeManagerAddress']} cannot see the {what} ({place.parent}). "
                    "Put it in a bucket that every node may read, or on a disk that they all share."
                )
    return capacity


def _answer(probe: "ray.ObjectRef") -> bool | None:
    try:
        return bool(ray.get(probe))
    except ray.exceptions.RayTaskError as error:
        raise BadInput(
            f"A node cannot run Longtail: {error.cause}. Install its dependencies on every node."
        ) from None
    except ray.exceptions.RayError:  # a spot node that went away just now
        return None
