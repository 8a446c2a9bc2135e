"""What the cluster has or can still bring, and what each piece of work asks of it."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from search_spaces.errors import BadInput

MEMORY_PER_CPU_TRIAL = 3 << 30
MOST_THREADS = 16
UNKNOWN_GPUS = 8


@dataclass(frozen=True)
class ResourceLimits:
    """How the user wants GPUs used."""

    max_gpus: int | None = None
    trials_per_gpu: int = 1
    device: str = "auto"
    cuda_graphs: bool = False


@dataclass(frozen=True)
class Capacity:
    """`slots` is how many workers can run at once. Each asks Ray for `cpus` and `gpus`."""

    slots: int
    cpus: int
    gpus: float
    most_workers: int
    gpus_to_come: bool = False
    cuda_graphs: bool = False

    def resources(self, workers: int = 1) -> dict[str, float]:
        """Return what each of a trial's workers asks for. Workers of one trial never share a GPU."""
        gpus = math.ceil(self.gpus) if workers > 1 else self.gpus
        return {name: amount for name, amount in {"CPU": self.cpus, "GPU": gpus}.items() if amount}

    def taken_by(self, workers: int) -> int:
        """Count the slots that a trial fills."""
        return workers * round(1 / self.gpus) if self.gpus and workers > 1 else workers


def autoscaler_gpus(config: Mapping[str, Any] | None) -> int:
    """Count the GPUs that a cluster file lets the autoscaler bring."""
    if not config:
        return 0
    nodes: list[int] = []
    most = config.get("max_workers", 2)
    head = config.get("head_node_type")
    for name, kind in config.get("available_node_types", {}).items():
        nodes += [kind.get("resources", {}).get("GPU", 0)] * kind.get(
            "max_workers", 0 if name == head else most
        )
    on_head = config.get("available_node_types", {}).get(head, {}).get("resources", {}).get("GPU", 0)
    return int(on_head + sum(sorted(nodes, reverse=True)[:most]))


def decide(
    nodes: Sequence[Mapping[str, float]], to_come: int, spending: ResourceLimits, workers: Sequence[int]
) -> Capacity:
    """Choose GPUs or CPUs. `workers` is of all the study's trials, done or not, so that it never changes:
    the number of threads decides the last bits of a CPU's arithmetic, and a resumed trial must match."""
    up = int(sum(node.get("GPU", 0) for node in nodes))
    gpus = max(up, to_come)
    if spending.device == "gpu" and not to_come:
        gpus = max(up, spending.max_gpus or (0 if up else UNKNOWN_GPUS))
    gpus = (
        0 if spending.device == "cpu" else min(gpus, gpus if spending.max_gpus is None else spending.max_gpus)
    )
    if gpus:
        # No CPUs are asked for: a GPU's share of its node's cores comes with it.
        share = spending.trials_per_gpu
        return Capacity(gpus * share, 0, math.floor(1e4 / share) / 1e4, gpus, up == 0, spending.cuda_graphs)
    sizes = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if not sizes:
        raise BadInput(
            "The cluster has no CPU or GPU to run on. If GPUs are still to come, add --device gpu."
        )
    by_memory = max(1, int(sum(node.get("memory", 0) for node in nodes) // MEMORY_PER_CPU_TRIAL))
    at_once = max(min(sum(workers), by_memory), *workers)
    threads = max(1, min(sum(sizes) // at_once, min(sizes), MOST_THREADS))
    while threads > 1 and sum(size // threads for size in sizes) < max(workers):
        threads -= 1
    slots = sum(size // threads for size in sizes)
    return Capacity(slots, threads, 0, slots)


def check_workers(workers: int, capacity: Capacity) -> None:
    """Refuse a trial that Ray would wait on for ever."""
    if workers > capacity.most_workers:
        unit = "GPUs" if capacity.gpus else "CPUs"
        raise BadInput(
            f"training.workers is {workers}, but this run can have only {capacity.most_workers} {unit}, and each "
            "worker needs one. Lower it; with the same training.piece_size, the result is the same."
        )


def describe_head() -> tuple[dict[str, Any] | None, bool]:
    """On the head node: return the file that `ray up` left, and whether KubeRay runs the cluster."""
    import yaml

    file = os.path.expanduser("~/ray_bootstrap_config.yaml")
    if not os.path.exists(file):
        return None, "RAY_CLUSTER_NAME" in os.environ
    with open(file, encoding="utf-8") as stream:
        config = yaml.safe_load(stream) or {}
    kinds = config.get("available_node_types", {})
    wanted = {
        name: {key: kind[key] for key in ("resources", "max_workers") if key in kind}
        for name, kind in kinds.items()
    }
    return {key: config[key] for key in ("max_workers", "head_node_type") if key in config} | {
        "available_node_types": wanted
    }, False
