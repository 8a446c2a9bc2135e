"""Passing a long stream of images through a network, chunk by chunk: in this process, or on Ray Data."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import pandas as pd

from orchestrator.execution.ray.session import ray_session
from storage.fs.paths import StoragePath, user_cache
from trainables.worker import Worker

Result = TypeVar("Result")


def map_chunks(
    work: Callable[[pd.DataFrame, Worker], Result],
    chunks: Sequence[pd.DataFrame],
    address: str | None,
    example_image: StoragePath,
) -> Generator[Result]:
    """Yield each chunk's result, in order. On Ray, `work` is sent to the nodes, which must see the images."""
    if not (address and chunks):
        worker = Worker()
        yield from (work(chunk, worker) for chunk in chunks)
        return
    with ray_session(address, user_cache() / "logs" / "ray-data.log") as joined:
        # This imports Ray, which must come after the session has set its environment.
        from orchestrator.execution.ray.data import map_on_ray_data

        yield from map_on_ray_data(work, chunks, example_image, joined)
