"""Which nodes get work. Each is checked when it joins, and again when work has failed on it."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import ray

from orchestrator.execution.capacity import Resources
from orchestrator.execution.jobs import JobFailure, explain_error
from orchestrator.execution.ray.attempts import ask_to_pause, take_stacks
from orchestrator.execution.ray.session import on_node
from search_spaces.errors import BadInput
from storage.fs.paths import StorageError, StoragePath

log = logging.getLogger("longtail.execution")

PROBE_SECONDS = 120
ANSWER_SECONDS = 30
# A node that passes its check is still left out after this many failures in a row. The cause may have been an outage
# that hit all nodes, so it gets one more chance later.
MOST_FAILURES_IN_A_ROW = 2
SECONDS_UNTIL_SECOND_CHANCE = 600.0
# An autoscaler would replace faulty nodes for ever, if they all come from one image or have one role.
MOST_FAULTY_NODES_REPLACED = 3

Node = dict[str, Any]


class NodeReport(NamedTuple):
    """What is wrong with a node, if anything. Each problem completes a sentence that begins with its name."""

    problem: str | None = None
    gpu_problem: str | None = None
    working_gpus: int = 0


def live_nodes() -> list[Node]:
    """List the nodes that are up."""
    return [node for node in ray.nodes() if node["Alive"]]


def _can_see(file: StoragePath) -> bool:
    with suppress(StorageError):
        return file.exists()
    return False


def inspect_node(files: Mapping[str, StoragePath], gpus: int) -> NodeReport:
    """Look for the files, and run a kernel on each GPU."""
    for what, file in files.items():
        if not _can_see(file):
            return NodeReport(
                f"cannot see the {what} ({file.parent}). "
                "Put it in a bucket that every node may read, or on a disk that they all share."
            )
    if not gpus:
        return NodeReport()
    from trainables.worker import cuda_problem  # only now, since torch takes seconds to import

    problems = {index: problem for index in range(gpus) if (problem := cuda_problem(index))}
    if not problems:
        return NodeReport(working_gpus=gpus)
    index, problem = next(iter(problems.items()))
    advice = (
        "CUDA_VISIBLE_DEVICES can hide it from Ray."
        if len(problems) < gpus
        else "It may not be NVIDIA's, or its driver is too old, or this torch has no kernels for it, as for a V100."
    )
    return NodeReport(
        gpu_problem=f"has a GPU that torch cannot use (GPU {index}: {problem}). {advice}",
        working_gpus=gpus - len(problems),
    )


class NodeChecker:
    """`files` has a file of each thing that nodes must see. A Ray that we started has only this machine."""

    def __init__(self, files: Mapping[str, StoragePath], device: str, joined: bool) -> None:
        self._files = files if joined else {}
        self._device = device
        self.joined = joined
        self.can_grow = False
        self._nodes: dict[str, Node] = {}
        self._reports: dict[str, NodeReport] = {}
        self._has_seen_a_working_gpu = False
        self._failed_work: dict[str, list[str]] = defaultdict(
            list
        )  # by node, since anything last worked there
        self._left_out_until: dict[str, float] = {}
        self._notes: set[str] = set()

    # Checks

    def check_new_nodes(self) -> None:
        """Check the nodes that have joined, and refuse to go on if no node could do the work."""
        live = live_nodes()
        self._check([node for node in live if node["NodeID"] not in self._reports])
        faults = self._faults()
        if not faults:
            return
        needed = "GPU" if any(self._gpus_wanted_of(self._nodes[node_id]) for node_id in faults) else "CPU"
        if self.falls_back_to_cpu:
            needed = "CPU"
        is_any_left = any(node["Resources"].get(needed) for node in live if node["NodeID"] not in faults)
        is_any_up = any(node["NodeID"] in faults for node in live)
        may_be_replaced = len(faults) < MOST_FAULTY_NODES_REPLACED and (self.can_grow or not is_any_up)
        if not (is_any_left or may_be_replaced):
            raise BadInput([*faults.values()][-1])
        for fault in faults.values():
            self._note(f"{fault} It gets no work.")

    def _check(self, nodes: Sequence[Node]) -> None:
        # What the driver cannot see either is an outage of the store, and no node's fault.
        files = {what: file for what, file in self._files.items() if nodes and _can_see(file)}
        probes = {}
        for node in nodes:
            self._nodes[node["NodeID"]] = node
            self._reports[node["NodeID"]] = NodeReport()
            if (gpus := self._gpus_wanted_of(node)) or files:
                # A process that has used a GPU keeps some of its memory, so it must end.
                probes[node["NodeID"]] = on_node(node, inspect_node, own_process=gpus > 0).remote(files, gpus)
        self._reports |= {node_id: _report_of(probe) for node_id, probe in probes.items()}
        self._has_seen_a_working_gpu |= any(report.working_gpus for report in self._reports.values())
        for node_id in probes:
            if self.falls_back_to_cpu and (problem := self._reports[node_id].gpu_problem):
                self._note(f"{self._name(node_id)} {problem} Trials there run on the CPU.")

    @property
    def falls_back_to_cpu(self) -> bool:
        """Whether work that is given a GPU uses the CPU: only if the user left it open, and no GPU has ever worked."""
        has_failed = any(report.gpu_problem for report in self._reports.values())
        return self._device == "auto" and has_failed and not self._has_seen_a_working_gpu

    def _faults(self) -> dict[str, str]:
        faults = {}
        for node_id, report in self._reports.items():
            if report.problem:
                faults[node_id] = f"{self._name(node_id)} {report.problem}"
            elif report.gpu_problem and not self.falls_back_to_cpu:
                option = "--device gpu: " if self._device == "gpu" else ""
                faults[node_id] = f"{option}{self._name(node_id)} {report.gpu_problem}"
        return faults

    def usable_resources(self) -> list[dict[str, float]]:
        """List what each sound node offers, without the GPUs that torch cannot use."""
        self.check_new_nodes()
        without_gpus = {"GPU": 0} if self.falls_back_to_cpu else {}
        return [
            node["Resources"] | without_gpus for node in live_nodes() if node["NodeID"] not in self._faults()
        ]

    def _gpus_wanted_of(self, node: Node) -> int:
        return 0 if self._device == "cpu" else int(node["Resources"].get("GPU", 0))

    def _name(self, node_id: str) -> str:
        return f"The node {self._nodes[node_id]['NodeManagerAddress']}" if self.joined else "This machine"

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            log.warning("Note: %s", text)

    # Failures

    def nodes_to_avoid(self, resources: Resources, workers: int = 1) -> tuple[str, ...]:
        """Name the faulty nodes, and those on which work keeps failing unless these workers could go nowhere else."""
        faulty = set(self._faults())
        failing = {node_id for node_id, until in self._left_out_until.items() if time.monotonic() < until}
        others = (node for node in live_nodes() if node["NodeID"] not in faulty | failing)
        if failing and sum(_workers_that_fit(node, resources) for node in others) < workers:
            return tuple(sorted(faulty))
        return tuple(sorted(faulty | failing))

    def diagnose(self, attempt: str, work: str, failure: JobFailure, resources: Resources) -> JobFailure:
        """Find where an attempt at some work failed and whether it stalled, and judge those nodes."""
        if not failure.retryable:
            return failure
        nodes = live_nodes()
        answers = _ask_nodes(nodes, take_stacks, [attempt])
        suspects = [node for node in nodes if answers.get(node["NodeID"])]
        if stacks := "".join(stack for own in answers.values() for stack in own):
            failure = JobFailure.of_stall(stacks)
        avoided_before = self.nodes_to_avoid(resources)
        self._check(suspects or [node for node in nodes if node["NodeID"] in answers])
        # If a node is silent, it is that one's death that ended the attempt.
        if len(suspects) == 1 and len(answers) == len(nodes):
            self._count_failure(suspects[0]["NodeID"], work)
        newly_avoided = set(self.nodes_to_avoid(resources)).difference(avoided_before)
        for node_id in newly_avoided.difference(self._faults()):
            log.warning(
                "Note: %s is left out, since work keeps failing there. %s", self._name(node_id), failure.cause
            )
        return replace(failure, excluded_its_node=bool(newly_avoided))

    def stacks_of(self, attempts: Sequence[str]) -> str:
        """Gather the stacks of those attempts that stalled."""
        return "".join(
            stack for own in _ask_nodes(live_nodes(), take_stacks, attempts).values() for stack in own
        )

    def ask_to_pause(self, attempts: Sequence[str]) -> None:
        for node in live_nodes():
            on_node(node, ask_to_pause).remote(attempts)

    def _count_failure(self, node_id: str, work: str) -> None:
        now = time.monotonic()
        if now < self._left_out_until.get(node_id, 0):  # it had begun before the node was left out
            return
        self._failed_work[node_id].append(work)
        if len(self._failed_work[node_id]) >= MOST_FAILURES_IN_A_ROW:
            had_second_chance = node_id in self._left_out_until
            self._left_out_until[node_id] = (
                math.inf if had_second_chance else now + SECONDS_UNTIL_SECOND_CHANCE
            )

    def note_success(self, node_id: str) -> None:
        """Clear a node on which work has made progress."""
        self._failed_work.pop(node_id, None)
        self._left_out_until.pop(node_id, None)

    def note_work_at_fault(self, work: str) -> None:
        """Take back what nodes were blamed for, now that this work has failed wherever it ran."""
        for node_id, failed in self._failed_work.items():
            failed[:] = [other for other in failed if other != work]
            if len(failed) < MOST_FAILURES_IN_A_ROW:
                self._left_out_until.pop(node_id, None)


def _workers_that_fit(node: Node, resources: Resources) -> int:
    return min(int(node["Resources"].get(name, 0) / amount) for name, amount in resources.items())


def _ask_nodes(nodes: Sequence[Node], function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """Run a function on each node, and return the answers that come in time."""
    asked = {on_node(node, function).remote(*arguments): node["NodeID"] for node in nodes}
    answers = {}
    for reference in ray.wait(list(asked), num_returns=len(asked), timeout=ANSWER_SECONDS)[0]:
        with suppress(ray.exceptions.RayError):
            answers[asked[reference]] = ray.get(reference)
    return answers


def _report_of(probe: "ray.ObjectRef") -> NodeReport:
    try:
        report: NodeReport = ray.get(probe, timeout=PROBE_SECONDS)
    except ray.exceptions.RayTaskError as error:
        cause = explain_error(error.cause)
        return NodeReport(f"cannot run Longtail ({cause}). Install its dependencies on every node.")
    except ray.exceptions.RayError:  # a node that is slow to answer, or a spot node that went away just now
        return NodeReport()
    return report
