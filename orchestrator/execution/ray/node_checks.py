"""Checking each node once, whenever it joins: that it sees the workspace and the images, and can use its GPU."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import ray

from orchestrator.execution.ray.session import on_node
from search_spaces.errors import BadInput
from storage.fs.paths import StorageError, StoragePath

log = logging.getLogger("longtail.execution")

PROBE_SECONDS = 120

Node = dict[str, Any]


class NodeReport(NamedTuple):
    """What is wrong with a node, if anything."""

    unseen: tuple[str, ...] = ()
    lacks_cuda: bool = False


def live_nodes() -> list[Node]:
    """List the nodes that are up."""
    return [node for node in ray.nodes() if node["Alive"]]


def _can_see(file: StoragePath) -> bool:
    with suppress(StorageError):
        return file.exists()
    return False


def _inspect_node(files: Mapping[str, StoragePath], has_gpu: bool) -> NodeReport:
    unseen = tuple(what for what, file in files.items() if not _can_see(file))
    if not has_gpu:
        return NodeReport(unseen)
    from trainables.worker import cuda_works  # only now, since torch takes seconds to import

    return NodeReport(unseen, lacks_cuda=not cuda_works())


class NodeChecker:
    """`files` has a file of each thing that nodes must see. A Ray that we started has only this machine."""

    def __init__(self, files: Mapping[str, StoragePath], device: str, joined: bool) -> None:
        self._files = files
        self._device = device
        self.joined = joined
        self._reports: dict[str, NodeReport] = {}

    def check_new_nodes(self) -> None:
        """Refuse a node that could not do the work, and warn of one that will do it on its CPU."""
        nodes = [node for node in live_nodes() if node["NodeID"] not in self._reports]
        for node, report in zip(nodes, self._inspect(nodes), strict=True):
            self._reports[node["NodeID"]] = report
            name = f"The node {node['NodeManagerAddress']}" if self.joined else "This machine"
            self._judge(name, report)

    def usable_resources(self) -> list[dict[str, float]]:
        """List what each node offers, without the GPUs that torch cannot use."""
        self.check_new_nodes()
        usable = []
        for node in live_nodes():
            lacks_cuda = self._reports.get(node["NodeID"], NodeReport()).lacks_cuda
            usable.append(node["Resources"] | {"GPU": 0} if lacks_cuda else node["Resources"])
        return usable

    def _wants_gpu_of(self, node: Node) -> bool:
        return self._device != "cpu" and bool(node["Resources"].get("GPU"))

    def _inspect(self, nodes: list[Node]) -> list[NodeReport]:
        files = self._files if self.joined else {}
        if not files and not any(map(self._wants_gpu_of, nodes)):
            return [NodeReport()] * len(nodes)
        probes = []
        for node in nodes:
            has_gpu = self._wants_gpu_of(node)
            # A process that has used a GPU keeps some of its memory, and cannot be confined to another. It must end.
            probes.append(on_node(node, _inspect_node, own_process=has_gpu).remote(files, has_gpu))
        return [_report_of(probe) for probe in probes]

    def _judge(self, name: str, report: NodeReport) -> None:
        for what in report.unseen:
            raise BadInput(
                f"{name} cannot see the {what} ({self._files[what].parent}). "
                "Put it in a bucket that every node may read, or on a disk that they all share."
            )
        if report.lacks_cuda:
            problem = (
                f"{name} has a GPU that torch cannot use through CUDA. It is not NVIDIA's, or its driver is too "
                "old, or this torch has no kernels for it, as for a V100, or is built for CPUs only."
            )
            if self._device == "gpu":
                raise BadInput(f"--device gpu: {problem}")
            log.warning("Note: %s Trials there run on the CPU.", problem)


def _report_of(probe: "ray.ObjectRef") -> NodeReport:
    try:
        report: NodeReport = ray.get(probe, timeout=PROBE_SECONDS)
    except ray.exceptions.RayTaskError as error:
        raise BadInput(
            f"A node cannot run Longtail: {error.cause}. Install its dependencies on every node."
        ) from None
    except ray.exceptions.RayError:  # a node that is slow to answer, or a spot node that went away just now
        return NodeReport()
    return report
