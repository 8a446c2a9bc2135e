"""Whole studies, timed from the command's start to its end."""

import json
import shutil
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.measuring import report, run_module
from benchmarks.photos import CAMERA, write_photos
from orchestrator.execution.ray.session import environment
from search_spaces.config.settings import Svm
from storage.workspace.layout import Workspace

MODEL = "resnet18.a1_in1k"
SIZE = 64
BASELINES = {"plain": "one plain PyTorch process", "tune": "Tune with a TorchTrainer per trial"}
EPOCHS = 3
RATE = 0.001
AREA = [0.35, 1.0]


def _study(scratch: Path, images: Path, **more: Any) -> Path:
    study = {
        "collection": str(images),
        "workspace": "workspace",
        "split": {"test": 10, "val": 5},
        "model": {"name": MODEL, "image_size": SIZE},
        "training": {
            "defaults": "paper",
            "optimizer": "adamw",
            "lr": RATE,
            "max_epochs": EPOCHS,
            "patience": None,
            "augment": {"area": AREA},
        },
        "svm": {"patience": None},
    }
    for cold in ("workspace", "user-cache"):
        shutil.rmtree(scratch / cold, ignore_errors=True)
    file = scratch / "study.yaml"
    file.write_text(json.dumps(study | more))
    return file


def _run(study: Path) -> tuple[float, pd.DataFrame]:
    from huggingface_hub.constants import HF_HOME

    with environment({"HF_HOME": HF_HOME, "XDG_CACHE_HOME": str(study.parent / "user-cache")}):
        seconds = run_module("orchestrator", "run", study, scratch=study.parent).seconds
    return seconds, pd.read_csv(study.parent / "workspace/report/results.csv", dtype={"trial": str})


def _accuracies(results: pd.DataFrame) -> str:
    means = results.groupby("method")["accuracy"].mean()
    return f"accuracy {means['finetune']:.1f} fine-tuned, {means['svm']:.1f} SVM"


def on_camera_jpegs(scratch: Path, collection: Path | None) -> None:
    """Run the grid on images of 3 megapixels."""
    _time_grid(scratch, write_photos(scratch / "camera", 10, 40, CAMERA), targets={"plain": 3})


def on_thumbnails(scratch: Path, collection: Path | None) -> None:
    """Run the grid on small images, where what every run pays at its start counts most."""
    images = collection or write_photos(scratch / "thumbnails", 10, 40, (160, 120))
    _time_grid(scratch, images, targets={"plain": 1.2, "tune": 4})


def _time_grid(scratch: Path, images: Path, targets: dict[str, float]) -> None:
    """Time 8 short fine-tunes and 8 SVM sweeps from cold caches, against baselines on the same images."""
    axes = {"method": ["finetune", "svm"], "dataset.classes": [5, 10], "dataset.images": [10, 20]}
    study = _study(
        scratch, images, seeds=[0, 1], experiments={"grid": {"dataset": {"shape": "uniform"}, "grid": axes}}
    )
    ours, results = _run(study)
    print(f"A finished study, run again: {_run(study)[0]:.1f} s")
    cells = []
    for row in results.itertuples():
        used = Workspace.open(str(scratch / "workspace")).trial(row.trial).images()
        parts = {part: rows[["image", "label"]].to_numpy().tolist() for part, rows in used.groupby("split")}
        recipe = {
            "model": MODEL,
            "image_size": SIZE,
            "epochs": EPOCHS,
            "lr": RATE,
            "area": AREA,
            "penalties": Svm().penalties,
        }
        cells.append(
            parts
            | recipe
            | {
                "root": str(images),
                "labels": sorted(set(used["label"])),
                "method": row.method,
                "seed": row.seed,
            }
        )
    (scratch / "cells.json").write_text(json.dumps(cells))
    for kind, target in targets.items():
        theirs = run_module("benchmarks.baselines", kind, scratch / "cells.json", scratch=scratch)
        scored = results.assign(accuracy=json.loads(theirs.output.splitlines()[-1]))
        details = (
            f"ours {ours:.0f} s, {_accuracies(results)}; theirs {theirs.seconds:.0f} s, {_accuracies(scored)}"
        )
        report(
            f"Grid on {images.name}, times faster than {BASELINES[kind]}",
            theirs.seconds / ours,
            target,
            details,
        )


def shrinking(scratch: Path, collection: Path | None) -> None:
    """Compare fine-tunes on shrunk images with the same on the originals, over three seeds."""
    images = collection or write_photos(scratch / "camera", 10, 40, CAMERA)
    experiment = {
        "dataset": {"shape": "uniform", "classes": 10, "images": 20},
        "model": {"image_size": 48},
        "training": {"max_epochs": 8},
        "grid": {"model.source_size": [96, 100_000]},
    }
    results = _run(_study(scratch, images, seeds=[0, 1, 2], experiments={"shrinking": experiment}))[1]
    shrunk, original = (runs["accuracy"] for _, runs in results.groupby("model.source_size"))
    details = (
        f"{shrunk.mean():.1f} ± {shrunk.std():.1f} shrunk to 96 pixels, {original.mean():.1f} ± "
        f"{original.std():.1f} on the originals"
    )
    report(
        "Accuracy on shrunk images over that on the originals", shrunk.mean() / original.mean(), None, details
    )
