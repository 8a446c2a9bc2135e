"""What a cluster's autoscaler can bring, according to its cluster file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from orchestrator.execution.capacity import (
    MEMORY_PER_CPU_TRIAL,
    Capacity,
    ComputeOptions,
    Resources,
    decide_capacity,
)

DEFAULT_MAX_WORKERS = 2


@dataclass(frozen=True, kw_only=True)
class NodeType:
    """An entry of `available_node_types`."""

    name: str
    resources: Resources
    min_workers: int
    max_workers: int
    instance_type: str | None
    is_spot: bool

    @property
    def size(self) -> tuple[float, float]:
        return self.resources.get("GPU", 0), self.resources.get("CPU", 0)


@dataclass(frozen=True, kw_only=True)
class ClusterFile:
    """The machines of a cluster file. Without a file, there are none."""

    node_types: tuple[NodeType, ...] = ()
    head_type: str | None = None
    max_workers: int = 0

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "ClusterFile":
        max_workers = config.get("max_workers", DEFAULT_MAX_WORKERS)
        head_type = config.get("head_node_type")
        node_types = []
        for name, entry in config.get("available_node_types", {}).items():
            machine = entry.get("node_config", {})
            node_types.append(
                NodeType(
                    name=name,
                    resources=entry.get("resources", {}),
                    min_workers=entry.get("min_workers", 0),
                    max_workers=entry.get("max_workers", 0 if name == head_type else max_workers),
                    instance_type=machine.get("InstanceType"),
                    is_spot=machine.get("InstanceMarketOptions", {}).get("MarketType") == "spot",
                )
            )
        return cls(node_types=tuple(node_types), head_type=head_type, max_workers=max_workers)

    @property
    def min_workers(self) -> int:
        return sum(node_type.min_workers for node_type in self.node_types)

    def most_nodes(self, resource: str, largest_first: bool = False) -> list[Resources]:
        """List the head and all the workers with a resource that the file allows.

        Each one-worker trial asks for a machine by itself, so the autoscaler uses up the smallest type first.
        """
        useful = [node_type for node_type in self.node_types if node_type.resources.get(resource)]
        useful.sort(key=lambda node_type: node_type.size, reverse=largest_first)
        workers = [node_type.resources for node_type in useful for _ in range(node_type.max_workers)]
        head = [node_type.resources for node_type in useful if node_type.name == self.head_type]
        return head + workers[: self.max_workers]

    def gpus(self, largest_trial: int = 1) -> int:
        """Count the GPUs that a study can have at once."""
        one_at_a_time = _total(self.most_nodes("GPU"), "GPU")
        on_the_largest_nodes = _total(self.most_nodes("GPU", largest_first=True), "GPU")
        return max(one_at_a_time, min(largest_trial, on_the_largest_nodes))

    def capacity(
        self, nodes_up: Sequence[Resources], options: ComputeOptions, trial_workers: Sequence[int]
    ) -> Capacity:
        """Share out the nodes that are up, and those that can still come."""
        cpu_nodes = [_with_memory(node) for node in self.most_nodes("CPU")]
        cpus_can_grow = _total(cpu_nodes, "CPU") > _total(nodes_up, "CPU")
        gpus = self.gpus(max(trial_workers))
        has_gpus = gpus or _total(nodes_up, "GPU") or options.device == "gpu"
        uses_gpus = has_gpus and options.device != "cpu" and options.max_gpus != 0
        if cpus_can_grow and not uses_gpus:
            return replace(
                decide_capacity(cpu_nodes, 0, replace(options, device="cpu"), trial_workers), can_grow=True
            )
        return decide_capacity(nodes_up, gpus, options, trial_workers)


def _total(nodes: Sequence[Resources], resource: str) -> int:
    return int(sum(node.get(resource, 0) for node in nodes))


def _with_memory(node: Resources) -> Resources:
    """Where a file does not state a node's memory, assume enough for a trial on each core."""
    return {"memory": node["CPU"] * MEMORY_PER_CPU_TRIAL, **node}


class HeadNodeInfo(NamedTuple):
    """What the head node knows of nodes that are not up yet."""

    cluster_file: ClusterFile
    is_kuberay: bool


def inspect_head_node() -> HeadNodeInfo:
    """Read the cluster file that `ray up` leaves on the head. This must run there."""
    file = Path.home() / "ray_bootstrap_config.yaml"
    if not file.exists():
        return HeadNodeInfo(ClusterFile(), is_kuberay="RAY_CLUSTER_NAME" in os.environ)
    config = yaml.safe_load(file.read_text(encoding="utf-8")) or {}
    return HeadNodeInfo(ClusterFile.parse(config), is_kuberay=False)
