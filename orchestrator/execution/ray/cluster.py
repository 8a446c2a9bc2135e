"""Looking the cluster over before any trial starts."""

import logging
import math
import time
from collections.abc import Sequence

import ray

from orchestrator.execution.capacity import Capacity, ComputeOptions, decide_capacity
from orchestrator.execution.ray.autoscaler import inspect_head_node
from orchestrator.execution.ray.node_checks import NodeChecker, live_nodes
from orchestrator.execution.ray.workers import ON_HEAD_NODE
from search_spaces.errors import BadInput
from search_spaces.wording import counted

log = logging.getLogger("longtail.execution")

SECONDS_FOR_LISTED_WORKERS = 300.0


def survey(
    checker: NodeChecker, options: ComputeOptions, trial_workers: Sequence[int], deadline: float = math.inf
) -> Capacity:
    """Find what the open Ray offers or can bring, and refuse work that its nodes could not do."""
    if not checker.joined:
        return _survey_this_machine(checker, options, trial_workers)
    capacity = _survey_cluster(checker, options, trial_workers, deadline)
    checker.can_grow = capacity.can_grow
    return capacity


def _survey_this_machine(
    checker: NodeChecker, options: ComputeOptions, trial_workers: Sequence[int]
) -> Capacity:
    nodes = checker.usable_resources()
    if options.device == "gpu" and not any(node.get("GPU") for node in nodes):
        raise BadInput("--device gpu: this machine has no GPU that Ray can see.")
    return decide_capacity(nodes, 0, options, trial_workers)


def _survey_cluster(
    checker: NodeChecker, options: ComputeOptions, trial_workers: Sequence[int], deadline: float
) -> Capacity:
    head = ray.get(ray.remote(inspect_head_node).options(num_cpus=0, resources=ON_HEAD_NODE).remote())
    patience = min(SECONDS_FOR_LISTED_WORKERS, 60 * options.max_wait)
    _wait_for_listed_workers(head.cluster_file.min_workers, min(deadline, time.time() + patience))
    nodes = checker.usable_resources()
    if head.is_kuberay and options.device == "auto" and not any(node.get("GPU") for node in nodes):
        raise BadInput(
            "No GPU is up, and KubeRay does not tell whether one can come. Add --device gpu or --device cpu."
        )
    return head.cluster_file.capacity(nodes, options, trial_workers)


def _wait_for_listed_workers(listed: int, until: float) -> None:
    """`ray up` returns before the workers have joined. A run that began at once would never use them."""

    def missing() -> int:
        return listed + 1 - len(live_nodes())

    if missing() > 0:
        log.info("Waiting for %s of the cluster file to join.", counted(missing(), "worker"))
    while missing() > 0:
        if time.time() > until:
            log.warning("Note: going on without %s that did not join.", counted(missing(), "worker"))
            return
        time.sleep(1)
