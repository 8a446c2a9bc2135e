"""The requests that a run makes to a bucket, counted by an S3 server on 127.0.0.1."""

import json
import logging
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from benchmarks.measuring import report, run_module
from benchmarks.photos import write_photos
from orchestrator.execution.ray.session import environment

FEW_SEEDS = 2
MORE_SEEDS = 8


@contextmanager
def counting_server() -> Iterator[tuple[dict[str, str], list[str]]]:
    """Yield the variables that lead to a new bucket, `bench`, and the list of the requests made to it."""
    import fsspec
    from moto.server import ThreadedMotoServer

    requests: list[str] = []

    def note(record: Any) -> bool:
        requests.append(unquote(record.getMessage()))
        return False

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    logging.getLogger("werkzeug").setLevel(logging.INFO)
    logging.getLogger("werkzeug").addFilter(note)
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_ACCESS_KEY_ID": "bench",
        "AWS_SECRET_ACCESS_KEY": "bench",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    try:
        with environment(variables):
            fsspec.filesystem("s3", skip_instance_cache=True).makedirs("bench", exist_ok=True)
        yield variables, requests
    finally:
        server.stop()
        logging.getLogger("werkzeug").removeFilter(note)


def requests_per_trial(scratch: Path, collection: Path | None) -> None:
    """Run a study of few trials and one of more, twice each. The difference leaves out what any run costs."""
    from huggingface_hub.constants import HF_HOME

    photos = collection or write_photos(scratch / "photos-10x10-thumbnails", 10, 10, (96, 72))
    work = scratch / "bucket"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    made: dict[tuple[str, int], list[str]] = {}
    with counting_server() as (variables, requests):
        for seeds in (FEW_SEEDS, MORE_SEEDS):
            study = {
                "collection": str(photos),
                "workspace": f"s3://bench/{seeds}",
                "split": {"test": 2, "val": 2},
                "seeds": list(range(seeds)),
                "model": {"image_size": 75},
                "dataset": {"shape": "uniform", "classes": 4, "images": 4},
                "training": {"max_epochs": 3},
                "experiments": {"methods": {"grid": {"method": ["finetune", "svm"]}}},
            }
            (work / "study.yaml").write_text(json.dumps(study))
            for run in ("run", "rerun"):
                requests.clear()
                with environment(
                    variables | {"HF_HOME": HF_HOME, "XDG_CACHE_HOME": str(work / f"cache-{seeds}")}
                ):
                    run_module("orchestrator", "run", work / "study.yaml", scratch=work)
                made[run, seeds] = list(requests)
                (work / f"{run}-{seeds}.txt").write_text("\n".join(requests))
    trials = 2 * (MORE_SEEDS - FEW_SEEDS)
    for run, target in (("run", 20), ("rerun", 2)):
        few, more = made[run, FEW_SEEDS], made[run, MORE_SEEDS]
        kinds = Counter(
            verb for request in more for verb in ("GET", "PUT", "HEAD", "DELETE") if verb in request
        )
        weights = sum("GET" in request and "model.safetensors HTTP" in request for request in more)
        details = (
            f"{len(more)} for {2 * MORE_SEEDS} trials: {dict(kinds)}, with {weights} downloads of weights"
        )
        report(
            f"Requests for each trial of a {run}",
            (len(more) - len(few)) / trials,
            target,
            details,
            at_most=True,
        )
