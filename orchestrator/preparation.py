"""The Ray tasks around the trials: shared images and features before them, remedies after."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd
import ray

from orchestrator import tasks
from orchestrator.capacity import Capacity
from orchestrator.cells import Cell
from orchestrator.jobs import explain
from orchestrator.planning import Plan
from orchestrator.progress import Board
from search_spaces.remedies import to_fit
from search_spaces.trials import BackboneSpec
from storage.cache.images import SHARD_IMAGES, Cropped, Resized, View, features_folder
from storage.cache.shards import ShardLookup
from storage.fs.paths import StoragePath
from trainables.inference.features import SHARD_FEATURES

RETRIES = 5


def _run_all(
    title: str,
    function: Callable[..., None],
    calls: Sequence[tuple[Any, ...]],
    resources: dict[str, float],
    at_once: int,
    board: Board,
    deadline: float,
) -> Iterator[tuple[int, str]]:
    """Run calls, a few at a time, starting none after the deadline. Yield the number and cause of each failure."""
    remote = ray.remote(function).options(
        num_cpus=resources.get("CPU", 0), num_gpus=resources.get("GPU", 0), max_retries=RETRIES
    )
    waiting, running = list(enumerate(calls))[::-1], dict[Any, int]()
    while (waiting or running) and time.time() < deadline:
        board.stage = f"{title}: {len(calls) - len(waiting) - len(running)} of {len(calls)}"
        while waiting and len(running) < at_once:
            number, arguments = waiting.pop()
            running[remote.remote(*arguments)] = number
        for done in ray.wait(list(running), timeout=0.5)[0]:
            try:
                ray.get(done)
            except ray.exceptions.RayError as error:
                yield running[done], explain(getattr(error, "cause", None) or error)
            del running[done]
    for late in running:
        ray.cancel(late, force=True)
    board.stage = None


def _lacking(folder: StoragePath, parts: list[pd.DataFrame]) -> pd.DataFrame:
    images = pd.concat(parts).drop_duplicates("digest")
    return images.iloc[ShardLookup.find(folder, images["digest"].tolist()).missing]


def _chunks(length: int, most: int, at_once: int) -> list[slice]:
    """Cut into as few even packs as keep every worker busy."""
    count = math.ceil(length / most / at_once) * at_once
    size = max(32, math.ceil(length / max(count, 1)))
    return [slice(start, start + size) for start in range(0, length, size)]


def fill_cache(plan: Plan, cells: Sequence[Cell], capacity: Capacity, board: Board, deadline: float) -> None:
    """Make once what these cells' trials would each make for themselves. A failure is left for them to report."""
    cache, root = plan.workspace.cache, plan.collection.root
    views: dict[View, list[pd.DataFrame]] = defaultdict(list)
    features: dict[StoragePath, tuple[BackboneSpec, list[pd.DataFrame]]] = {}
    # Small datasets first, so that they lie in few packs and a node fetches little for them.
    for cell in sorted(cells, key=lambda cell: sum(cell.draw.counts) if cell.draw else 0):
        assert cell.spec and cell.draw
        network, images = cell.spec.model, plan.pool.images(cell.draw, cell.seed)
        train, images = images["split"] == "train", images[["image", "digest"]]
        if cell.spec.method == "svm":
            features.setdefault(features_folder(cache, network), (network, []))[1].append(images)
        else:
            views[Resized(network.source_size or 0)].append(images[train])
            views[Cropped.of(network)].append(images[~train])
    feature_calls, resources = [], capacity.resources()
    for folder, (network, parts) in features.items():
        images = _lacking(folder, parts)
        views[Cropped.of(network)].append(images)
        chunks = _chunks(len(images), SHARD_FEATURES, capacity.slots)
        feature_calls += [(network, images.iloc[chunk], root, cache, resources) for chunk in chunks]
    wanted: dict[tuple[str, str], list[View]] = defaultdict(list)
    for view, parts in views.items():
        for key in _lacking(cache / view.name, parts).itertuples(index=False, name=None):
            wanted[key].append(view)
    # Asking for more cores than the allowed GPUs come with would make the autoscaler bring more of them.
    cores = max(int(ray.cluster_resources().get("CPU", 0)), 4 * capacity.most_workers if capacity.gpus else 1)
    items = list(wanted.items())
    view_calls = [(cache, root, dict(items[chunk])) for chunk in _chunks(len(items), SHARD_IMAGES, cores)]
    list(
        _run_all(
            "Resizing images, in packs", tasks.make_views, view_calls, {"CPU": 1}, cores, board, deadline
        )
    )
    list(
        _run_all(
            "Extracting features, in packs",
            tasks.make_features,
            feature_calls,
            resources,
            capacity.slots,
            board,
            deadline,
        )
    )


def fit_missing_remedies(plan: Plan, capacity: Capacity, board: Board, deadline: float) -> None:
    """Fit the remedies that cells ask of finished trials."""
    wanted: dict[str, list[str]] = defaultdict(list)
    for cell in plan.cells:
        if cell.spec and plan.lacks_remedy(cell):
            if cell.spec.id not in wanted:
                plan.write_inputs(cell)
            wanted[cell.spec.id] += to_fit(cell.settings.remedy, cell.spec.method)
    folders, resources = [plan.workspace.trial(id) for id in wanted], capacity.resources()
    for folder in folders:
        folder.tidy()
    calls = [(folder, wanted[folder.id], resources) for folder in folders]
    for number, cause in _run_all(
        "Fitting remedies", tasks.make_remedies, calls, resources, capacity.slots, board, deadline
    ):
        folders[number].fail(f"Fitting a remedy: {cause}")
