"""How the driver's own work grows with the number of searches. The trials are given made-up results."""

import json
import shutil
import time
from pathlib import Path

from benchmarks.measuring import report
from benchmarks.photos import write_photos
from orchestrator.execution.capacity import Capacity
from orchestrator.execution.events import Event
from orchestrator.execution.listeners.progress import ProgressDisplay
from orchestrator.execution.listeners.status_file import StatusFileWriter
from orchestrator.execution.scheduler import Scheduler
from orchestrator.planning.costs import TimeEstimator
from orchestrator.planning.loading import load_study
from orchestrator.planning.plan import make_plan
from orchestrator.planning.state import StudyState
from storage.workspace.layout import Workspace
from storage.workspace.records import Hardware, Timings, TrialResult

RESULT = TrialResult(
    val_accuracy=50.0,
    timings=Timings(seconds=1.0),
    classes=2,
    train_images=10,
    finished=0.0,
    versions={},
    hardware=Hardware(device="cpu", name="", workers=1, threads=1),
)


def growth(scratch: Path, collection: Path | None) -> None:
    """Plan and schedule 100 searches and 1,000, of four candidates and two seeds each."""
    photos = write_photos(scratch / "photos-10x10-thumbnails", 10, 10, (96, 72))
    _, few, many = (_seconds_for(searches, photos, scratch / "searches") for searches in (1, 100, 1000))
    details = f"{many:.1f} s against {few:.2f} s"
    report("Scheduling 1,000 searches, times as long as 100", many / few, 11, details, at_most=True)


def _seconds_for(searches: int, photos: Path, folder: Path) -> float:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    experiment = {
        "grid": {"training.weight_decay": [number / 1000 for number in range(searches)]},
        "search": {"trials": 4, "space": {"training.lr": {"low": 0.001, "high": 0.1}}},
    }
    keys = {
        "collection": str(photos),
        "seeds": [0, 1],
        "split": {"test": 2, "val": 2},
        "model": {"name": "test_resnet", "weights": "random", "image_size": 32},
        "experiments": {"rates": experiment},
    }
    (folder / "study.yaml").write_text(json.dumps(keys))
    study = load_study(folder / "study.yaml")
    Workspace.open(study.workspace, create=True)
    began = time.perf_counter()
    state = StudyState(make_plan(study))
    status_file = StatusFileWriter(state)
    display = ProgressDisplay(state.workspace, TimeEstimator())

    def emit(event: Event) -> None:
        status_file(event)
        display(event)

    with status_file.writing(), display.showing():
        scheduler = Scheduler(state, Capacity(slots=1, cpus=1, most_workers=1), emit)
        while job := scheduler.next_job():
            job.folder.finish(RESULT)
            scheduler.job_ended(job.folder.id)
    return time.perf_counter() - began
