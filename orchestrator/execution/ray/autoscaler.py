"""What a cluster's autoscaler can still bring, from the file that `ray up` leaves on the head."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

DEFAULT_MAX_WORKERS = 2


class HeadNodeInfo(NamedTuple):
    """What the head node knows of nodes that are not up yet."""

    gpus_to_come: int
    is_kuberay: bool


def inspect_head_node() -> HeadNodeInfo:
    """Read the cluster file. This must run on the head."""
    file = Path.home() / "ray_bootstrap_config.yaml"
    if not file.exists():
        return HeadNodeInfo(gpus_to_come=0, is_kuberay="RAY_CLUSTER_NAME" in os.environ)
    config = yaml.safe_load(file.read_text(encoding="utf-8")) or {}
    return HeadNodeInfo(gpus_to_come=autoscaler_gpus(config), is_kuberay=False)


def autoscaler_gpus(config: Mapping[str, Any]) -> int:
    """Count the GPUs that a cluster file allows, with the largest nodes that it can have."""
    max_workers = config.get("max_workers", DEFAULT_MAX_WORKERS)
    on_head = 0
    on_workers: list[int] = []
    for name, node_type in config.get("available_node_types", {}).items():
        gpus = node_type.get("resources", {}).get("GPU", 0)
        is_head = name == config.get("head_node_type")
        if is_head:
            on_head = gpus
        on_workers += [gpus] * node_type.get("max_workers", 0 if is_head else max_workers)
    return int(on_head + sum(sorted(on_workers, reverse=True)[:max_workers]))
