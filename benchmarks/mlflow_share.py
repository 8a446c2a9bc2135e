"""How much of the driver's time goes into MLflow, in a run of many small trials on Ray."""

import json
import shutil
import sys
import time
from pathlib import Path

import orchestrator
from benchmarks.measuring import report, run_module
from benchmarks.photos import write_photos
from orchestrator.workflows import run as run_workflow

TRIALS = 300


def of_driver(scratch: Path, collection: Path | None) -> None:
    """Compare the driver's own CPU seconds with those of the same run when it records nothing."""
    photos = write_photos(scratch / "photos-10x10-thumbnails", 10, 10, (96, 72))
    work = scratch / "mlflow"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    study = {
        "collection": str(photos),
        "seeds": list(range(TRIALS // 10)),
        "split": {"test": 2, "val": 2},
        "method": "svm",
        "model": {"name": "test_resnet", "weights": "random", "image_size": 32},
        "dataset": {"shape": "uniform"},
        "experiments": {"small": {"grid": {"dataset.classes": [4, 5, 6, 7, 8], "dataset.images": [2, 4]}}},
    }
    (work / "study.yaml").write_text(json.dumps(study))
    recorded, bare = (run_module(__name__, work, kind, scratch=work) for kind in ("recorded", "bare"))
    with_it, without = (float(run.output.split()[-1]) for run in (recorded, bare))
    details = (
        f"{with_it:.0f} CPU seconds against {without:.0f}; the runs took {recorded.seconds:.0f} s and "
        f"{bare.seconds:.0f} s"
    )
    report(f"MLflow's share of the driver, with {TRIALS} trials", 1 - without / with_it, 0.25, details, True)


if __name__ == "__main__":
    folder, kind = Path(sys.argv[1]), sys.argv[2]
    if kind == "bare":
        vars(run_workflow)["open_recorder"] = lambda study, folder: None
    orchestrator.run(orchestrator.load_study(folder / "study.yaml", workspace=folder / kind))
    print(time.process_time())
