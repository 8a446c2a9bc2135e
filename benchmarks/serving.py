"""How long a loaded or served model takes for one image, beside its network alone."""

import base64
import json
import os
import runpy
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

import orchestrator
from benchmarks.measuring import report
from benchmarks.photos import write_photos
from orchestrator.execution.ray.session import free_port

REQUESTS = 60
PAUSE_SECONDS = 0.05


def one_image(scratch: Path, collection: Path | None) -> None:
    """Ask `fit`'s default model about one JPEG at a time. The ways take turns, and each gives its median."""
    photos = write_photos(scratch / "photos-4x10", classes=4, images=10, size=(500, 375))
    folder = scratch / "served-model"
    orchestrator.fit(photos, folder, workspace=scratch / "served-workspace", minutes=0)
    data = next(photos.glob("*/*")).read_bytes()
    alone = runpy.run_path(str(folder / "classifier.py"))["Classifier"](str(folder))
    inputs = alone.inputs(data)
    loaded = orchestrator.load_model(folder, device="cpu")

    port = free_port()
    body = json.dumps({"inputs": [base64.b64encode(data).decode()]}).encode()
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/invocations", body, {"Content-Type": "application/json"}
    )
    programs = Path(sys.executable).parent
    server = psutil.Popen(
        [programs / "mlflow", "models", "serve", "-m", folder, "--env-manager", "local", "--port", str(port)],
        env=os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "MLFLOW_DISABLE_TELEMETRY": "true"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    try:
        _wait_for_answer(request, server)
        network, served, in_process = _median_seconds(
            lambda: alone.run(inputs),
            lambda: urllib.request.urlopen(request).read(),
            lambda: loaded.predict(data, triage=True),
        )
    finally:
        for process in [*server.children(recursive=True), server]:
            process.kill()
    for way, seconds in (("A served model", served), ("load_model", in_process)):
        details = f"{1000 * seconds:.0f} ms against {1000 * network:.0f} ms"
        report(
            f"{way} for one image, over its network in fp32", seconds / network, 1.3, details, at_most=True
        )


def _wait_for_answer(request: urllib.request.Request, server: psutil.Popen) -> None:
    while server.poll() is None:
        with suppress(urllib.error.URLError):
            urllib.request.urlopen(request.full_url.replace("invocations", "ping"))
            return
        time.sleep(0.5)
    raise RuntimeError("MLflow's server did not start.")


def _median_seconds(*calls: Callable[[], object]) -> list[float]:
    seconds: list[list[float]] = [[] for _ in calls]
    for _ in range(REQUESTS):
        for call, own in zip(calls, seconds, strict=True):
            time.sleep(PAUSE_SECONDS)  # or the other process's idle threads would still be spinning
            began = time.perf_counter()
            call()
            own.append(time.perf_counter() - began)
    return [statistics.median(own) for own in seconds]
