"""A study of fine-tunes, SVMs and a rate search, against an expert's Ray Tune script. Each command is timed whole."""

import json
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.measuring import report, run_module
from benchmarks.photos import CAMERA, write_photos
from orchestrator.execution.ray.session import environment
from search_spaces.halving import first_rung
from storage.workspace.layout import Workspace

SIZE = 96
CLASSES = 10
IMAGES_PER_CLASS = 60
NEW_IMAGES_PER_CLASS = 5
SCRIPTS = {False: "the Tune script", True: "the Tune script with images shrunk beforehand"}


@dataclass(frozen=True)
class Day:
    epochs: int
    seeds: tuple[int, ...]
    highest_rate: float
    candidates: int


FIRST_DAY = Day(epochs=8, seeds=(0, 1), highest_rate=0.01, candidates=8)
NEXT_DAY = Day(epochs=16, seeds=(0, 1, 2), highest_rate=0.03, candidates=8)
LOWEST_RATE = 0.0003


def on_camera_jpegs(scratch: Path, collection: Path | None) -> None:
    """Run the study on images of 3 megapixels."""
    images = write_photos(scratch / "camera", CLASSES, IMAGES_PER_CLASS, CAMERA)
    _compare(
        "A study on camera JPEGs", _emptied(scratch / "study"), images, FIRST_DAY, {False: 3, True: None}
    )


def on_thumbnails(scratch: Path, collection: Path | None) -> None:
    """Run it on small images. Then run it with twice the epochs, a wider range, a further seed and 50 new images."""
    source = collection or write_photos(
        scratch / "thumbnails", CLASSES, IMAGES_PER_CLASS + NEW_IMAGES_PER_CLASS, (96, 72)
    )
    work = _emptied(scratch / "study")
    _copy_images(source, work / "images", IMAGES_PER_CLASS)
    _compare("A study on thumbnails", work, work / "images", FIRST_DAY, {False: 2})
    print(f"    With nothing to do, it takes {_run(work / 'study.yaml')[0]:.1f} s")
    _copy_images(source, work / "images", IMAGES_PER_CLASS + NEW_IMAGES_PER_CLASS)
    _compare("The next day", work, work / "images", NEXT_DAY, {False: 3})


def _emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    return folder


def _copy_images(source: Path, target: Path, images: int) -> None:
    """Take the first images of the largest classes."""
    listed = [sorted(folder.iterdir()) for folder in sorted(source.iterdir()) if folder.is_dir()]
    for files in sorted(listed, key=len, reverse=True)[:CLASSES]:
        (folder := target / files[0].parent.name).mkdir(parents=True, exist_ok=True)
        for file in files[:images]:
            shutil.copy2(file, folder)


def write_study(work: Path, images: Path, day: Day) -> Path:
    """Write the study. All that it leaves out is the default, such as pretrained Inception-v3 and its recipe."""
    rates = {"low": LOWEST_RATE, "high": day.highest_rate, "log": True}
    study = {
        "collection": str(images),
        "workspace": "workspace",
        "split": {"test": 20, "val": 5},
        "seeds": day.seeds,
        "model": {"image_size": SIZE},
        "dataset": {"shape": "uniform", "classes": CLASSES, "images": 20},
        "training": {"max_epochs": day.epochs},
        "experiments": {
            "finetune": {"grid": {"dataset.images": [10, 30]}},
            "svm": {"method": "svm", "grid": {"dataset.classes": [5, 10], "dataset.images": [10, 30]}},
            "search": {"search": {"trials": day.candidates, "space": {"training.lr": rates}}},
        },
    }
    (work / "study.yaml").write_text(json.dumps(study))
    return work / "study.yaml"


def _run(study: Path) -> tuple[float, pd.DataFrame]:
    from huggingface_hub.constants import HF_HOME

    with environment({"HF_HOME": HF_HOME, "XDG_CACHE_HOME": str(study.parent / "user-cache")}):
        seconds = run_module("orchestrator", "run", study, scratch=study.parent).seconds
    return seconds, pd.read_csv(study.parent / "workspace/report/results.csv", dtype={"trial": str})


def _compare(title: str, work: Path, images: Path, day: Day, targets: dict[bool, float | None]) -> None:
    ours, results = _run(write_study(work, images, day))
    for shrink, target in targets.items():
        (work / "cells.json").write_text(json.dumps(_for_script(work, results, day) | {"shrink": shrink}))
        theirs = run_module(
            "benchmarks.tune_script", work / "cells.json", work / f"tune-{shrink}", scratch=work
        )
        scored = results.assign(accuracy=json.loads(theirs.output.splitlines()[-1]))
        details = (
            f"ours {ours:.0f} s, {_accuracies(results)}; theirs {theirs.seconds:.0f} s, {_accuracies(scored)}"
        )
        report(f"{title}, times as fast as {SCRIPTS[shrink]}", theirs.seconds / ours, target, details)


def _accuracies(results: pd.DataFrame) -> str:
    means = results.groupby("experiment")["accuracy"].mean()
    return "accuracy " + ", ".join(f"{value:.1f} ({name})" for name, value in means.items())


def _for_script(work: Path, results: pd.DataFrame, day: Day) -> dict[str, Any]:
    """Give the script each cell's very images, and the first epoch at which Longtail's search prunes."""
    cells = []
    search = {"low": LOWEST_RATE, "high": day.highest_rate, "trials": day.candidates}
    for row in results.itertuples():
        trial = Workspace.open(str(work / "workspace")).trial(row.trial)
        spec, used = trial.spec(), trial.images()
        used["target"] = pd.factorize(used["label"])[0]
        cell = {part: rows[["image", "target"]].to_numpy().tolist() for part, rows in used.groupby("split")}
        cell |= {"root": spec.images_root, "model": spec.model.name, "image_size": SIZE}
        cell |= {"method": spec.method, "seed": spec.seed, "classes": used["label"].nunique()}
        cell["lr"] = None if row.experiment == "search" else spec.training.lr
        cell |= {"penalties": spec.svm.penalties} if spec.method == "svm" else {"epochs": day.epochs}
        if row.experiment == "search":
            updates = math.ceil(len(cell["train"]) / spec.training.batch_size)
            search["first_rung"] = first_rung(spec.training, updates)
        cells.append(cell)
    return {"cells": cells, "search": search}


def shrinking(scratch: Path, collection: Path | None) -> None:
    """Compare fine-tunes on shrunk images with the same on the originals, over three seeds."""
    training = {"defaults": "paper", "optimizer": "adamw", "lr": 0.001, "max_epochs": 8, "patience": None}
    study = {
        "collection": str(collection or write_photos(scratch / "camera", CLASSES, IMAGES_PER_CLASS, CAMERA)),
        "workspace": "workspace",
        "split": {"test": 10, "val": 5},
        "seeds": [0, 1, 2],
        "model": {"name": "resnet18.a1_in1k", "image_size": 48},
        "dataset": {"shape": "uniform", "classes": 10, "images": 20},
        "training": training | {"augment": {"area": [0.35, 1.0]}},
        "experiments": {"shrinking": {"grid": {"model.source_size": [96, 100_000]}}},
    }
    file = _emptied(scratch / "study") / "study.yaml"
    file.write_text(json.dumps(study))
    shrunk, original = (runs["accuracy"] for _, runs in _run(file)[1].groupby("model.source_size"))
    details = (
        f"{shrunk.mean():.1f} ± {shrunk.std():.1f} shrunk to 96 pixels, {original.mean():.1f} ± "
        f"{original.std():.1f} on the originals"
    )
    report(
        "Accuracy on shrunk images over that on the originals", shrunk.mean() / original.mean(), None, details
    )
