"""Uses of Ray's private API. Check them whenever Ray's pinned version changes."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from orchestrator.execution.capacity import Resources
from orchestrator.execution.ray.autoscaler import ClusterFile


@contextmanager
def without_cloud_lookup(dashboard_modules: str = "StateHead") -> Iterator[None]:
    """Keep a Ray that starts here on 127.0.0.1, and from asking the cloud metadata addresses where it runs.

    The dashboard's usage module does that even with usage statistics off, and Ray has no switch for it.
    So the dashboard starts with only the modules named; Ray Train needs `StateHead` to free its CPUs.
    """
    from ray._private import ray_constants, services

    start_process = services.start_ray_process
    binds_outer_address = ray_constants.ENABLE_RAY_CLUSTER

    def start_with_fewer_modules(command: list[str], process_type: str, *args: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            command = [word for word in command if not word.startswith("--modules-to-load")]
            command.append(f"--modules-to-load={dashboard_modules}")
        return start_process(command, process_type, *args, **options)

    services.start_ray_process = start_with_fewer_modules
    ray_constants.ENABLE_RAY_CLUSTER = False  # in case Ray was imported before we set its environment
    try:
        yield
    finally:
        services.start_ray_process = start_process
        ray_constants.ENABLE_RAY_CLUSTER = binds_outer_address


@contextmanager
def without_unused_services() -> Iterator[None]:
    """Spare a Ray of our own its autoscaler, its log forwarder and its metrics. They take seconds to start."""
    from ray._private import services
    from ray._private.node import Node

    start_process = services.start_ray_process
    starters = (Node.start_monitor, Node.start_log_monitor)

    def start_with_minimal_agent(command: list[str], *args: Any, **options: Any) -> Any:
        command = [
            f"{word} --minimal" if word.startswith("--dashboard_agent_command=") else word for word in command
        ]
        return start_process(command, *args, **options)

    services.start_ray_process = start_with_minimal_agent
    Node.start_monitor = Node.start_log_monitor = lambda node: None
    try:
        yield
    finally:
        services.start_ray_process = start_process
        Node.start_monitor, Node.start_log_monitor = starters


@contextmanager
def without_dashboard() -> Iterator[None]:
    """Start no dashboard process at all. Ray would wait seconds for it, and only Ray Train asks it anything."""
    from ray._private import services

    start_api_server = services.start_api_server
    services.start_api_server = lambda *args, **options: (None, None)
    try:
        yield
    finally:
        services.start_api_server = start_api_server


def forget_auth_token() -> None:
    """Have Ray read its token afresh. A process keeps the first that it saw, which a second Ray would refuse."""
    from ray._raylet import AuthenticationTokenLoader

    AuthenticationTokenLoader.instance().reset_cache()


def check_cluster_file(config: dict[str, Any]) -> None:
    """Raise whatever Ray's launcher would for a cluster file. This makes no connection."""
    from ray.autoscaler._private.util import prepare_config, validate_config

    validate_config(prepare_config(copy.deepcopy(config)))


def ask_autoscaler(cluster: ClusterFile, placement_groups: Sequence[Sequence[Resources]]) -> dict[str, int]:
    """Count the nodes of each type, the head included, that the autoscaler would have for these requests."""
    from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.utils import ResourceRequestUtil
    from ray.core.generated.autoscaler_pb2 import GangResourceRequest

    node_types = {}
    for node_type in cluster.node_types:
        heads = int(node_type.name == cluster.head_type)
        node_types[node_type.name] = NodeTypeConfig(
            name=node_type.name,
            min_worker_nodes=node_type.min_workers + heads,
            max_worker_nodes=node_type.max_workers + heads,
            resources=dict(node_type.resources),
        )
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=node_types,
        max_num_nodes=cluster.max_workers + 1,
        gang_resource_requests=[
            GangResourceRequest(requests=[ResourceRequestUtil.make(dict(bundle)) for bundle in bundles])
            for bundles in placement_groups
        ],
    )
    reply = ResourceDemandScheduler().schedule(request)
    return {launch.instance_type: launch.count for launch in reply.to_launch}
