"""Chunks of images on Ray Data. A chunk whose node dies is done again on another."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import pandas as pd
import ray
import ray.data
from ray import cloudpickle

from orchestrator.execution.capacity import Capacity, Resources
from orchestrator.execution.ray.workers import allocation_of, failure_of
from search_spaces.errors import TrialsFailed

if TYPE_CHECKING:
    from trainables.worker import Worker


def map_on_ray_data(
    work: Callable[[pd.DataFrame, "Worker"], Any],
    chunks: Sequence[pd.DataFrame],
    capacity: Capacity,
) -> Iterator[Any]:
    """Run the chunks as tasks. An actor's chunks would wait for that actor, and so for a node that may never return."""
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    dataset = ray.data.from_items(
        [{"pickled": cloudpickle.dumps(chunk)} for chunk in chunks], override_num_blocks=len(chunks)
    )
    dataset.context.execution_options.preserve_order = True
    dataset.context.enable_progress_bars = False
    results = dataset.map(
        partial(_run_chunk, ray.put(cloudpickle.dumps(work)), capacity.resources()),
        num_cpus=capacity.cpus,
        num_gpus=capacity.gpus,
        compute=ray.data.TaskPoolStrategy(size=capacity.slots),
    )
    try:
        for block in results.iter_batches(batch_size=None, batch_format="pyarrow"):
            yield from map(cloudpickle.loads, block["pickled"].to_pylist())
    except ray.exceptions.RayError as error:
        raise TrialsFailed(f"A node failed: {failure_of(error).cause}") from error


@lru_cache(maxsize=1)
def _fetch_work(reference: Any) -> Any:
    """Load the network once in each process."""
    return cloudpickle.loads(ray.get(reference))


def _run_chunk(work: Any, resources: Resources, row: dict[str, bytes]) -> dict[str, bytes]:
    worker = allocation_of(resources).worker()
    worker.set_threads()
    return {"pickled": cloudpickle.dumps(_fetch_work(work)(cloudpickle.loads(row["pickled"]), worker))}
