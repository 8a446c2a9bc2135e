"""Handing machines from one task or trial to the next, so that none stays held and none is paid for twice."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table, remove_placement_group

SECONDS_TO_COME_FREE = 10.0
POLL_SECONDS = 0.05


def wait_for_freed_resources() -> None:
    """Wait until the nodes report what removed groups held as free.

    A request that came sooner would seem not to fit, and the autoscaler would bring another machine for it.
    """
    removed = {key for key, group in placement_group_table().items() if group["state"] == "REMOVED"}
    deadline = time.monotonic() + SECONDS_TO_COME_FREE
    while removed & _groups_that_nodes_report() and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)


def _groups_that_nodes_report() -> set[str]:
    """Ray names each resource of a group after the group's id, as in `GPU_group_ID`."""
    return {name.rpartition("_")[2] for name in ray.cluster_resources()}


@contextmanager
def freeing_resources_if_cut_short(was_stopped: Callable[[], bool]) -> Iterator[None]:
    """An interrupted Tuner leaves its trials running, and a stopped Ray Train can leave its request for machines."""
    groups_before = set(placement_group_table())
    try:
        yield
    except BaseException:
        _remove_new_groups(groups_before)
        raise
    if was_stopped():
        for _ in range(2):  # Ray Train's controller outlives its trial for a moment, and may still ask
            time.sleep(1)
            _remove_new_groups(groups_before)


def _remove_new_groups(groups_before: set[str]) -> None:
    """Leave other drivers' groups alone: a group's id ends with that of the job that made it.

    The state API would name the job too, but it needs a dashboard and cuts its listing short.
    """
    job_id = ray.get_runtime_context().get_job_id()
    for group_id in set(placement_group_table()) - groups_before:
        if group_id.endswith(job_id):
            remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group_id)))
