"""An epoch here and in timm's training script. That is no part of timm's package, so `TIMM_TRAIN` gives its path."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.measuring import report
from benchmarks.photos import write_photos
from benchmarks.trials import make_trial, with_default_recipe
from search_spaces.config.settings import Dataset, Model, Settings
from search_spaces.config.study import Split
from search_spaces.config.training import Schedule, Training
from storage.workspace.trial_folder import TrialFolder
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.worker import Worker, cpu_has_bf16

CLASSES = 10
BF16 = ["--amp", "--amp-dtype", "bfloat16"]
# By image size: the images of each class, and the target
SIZES = {96: (48, 1.4), 299: (13, 1.2)}
SEEDS = (0, 1, 2)
ROUNDS = 3  # the sides take turns, so that a machine's slow spell does not decide


class Run(NamedTuple):
    """Training images a second, in the fastest epoch, and the accuracy on held-out images."""

    rate: float
    accuracy: float


def epochs(scratch: Path, collection: Path | None) -> None:
    """Fine-tune Inception-v3 by the default recipe. timm has no way to freeze batch norm, and gets the rest of it."""
    for size, (images, target) in SIZES.items() if _has_script() else ():
        dataset = Dataset(shape="uniform", classes=CLASSES, images=images)
        settings = with_default_recipe(Settings(dataset=dataset, model=Model(image_size=size)))
        training = replace(settings.training, max_epochs=3, select="last", patience=None)
        ours = theirs = Run(0, 0)
        for _ in range(ROUNDS):
            trial = _make_trial(scratch, collection, replace(settings, training=training))
            ours = max(ours, _our_run(trial))
            theirs = max(theirs, *(_timms_run(trial, scratch / "timm", workers) for workers in (1, 2)))
        details = f"{ours.rate:.1f} against {theirs.rate:.1f} images a second"
        title = f"An epoch of Inception-v3 at {size} pixels, times the rate of timm's train.py"
        report(title, ours.rate / theirs.rate, target, details)


def accuracy(scratch: Path, collection: Path | None) -> None:
    """Fine-tune ResNet-18 by the same recipe on both sides, for long enough that chance decides little."""
    training = Training(
        optimizer="adamw", lr=3e-3, schedule=Schedule(kind="cosine"), max_epochs=15, select="last"
    )
    dataset = Dataset(shape="uniform", classes=CLASSES, images=16)
    settings = Settings(
        dataset=dataset, model=Model(name="resnet18.a1_in1k", image_size=112), training=training
    )
    if _has_script():
        trials = (_make_trial(scratch, collection, settings, seed, test=30) for seed in SEEDS)
        pairs = [(_our_run(each).accuracy, _timms_run(each, scratch / "timm", 1).accuracy) for each in trials]
        ours, theirs = np.transpose(pairs)
        details = f"{ours.round(1)} against {theirs.round(1)}"
        report(
            "ResNet-18's accuracy, over that of timm's train.py", ours.mean() / theirs.mean(), None, details
        )


def _has_script() -> bool:
    if "TIMM_TRAIN" not in os.environ:
        print("Against timm: not measured, since TIMM_TRAIN does not name its train.py")
    return "TIMM_TRAIN" in os.environ


def _make_trial(
    scratch: Path, collection: Path | None, settings: Settings, seed: int = 0, test: int = 2
) -> TrialFolder:
    photos = collection or write_photos(scratch / "photos-10x50", CLASSES, 50, (500, 375))
    shutil.rmtree(scratch / "timm", ignore_errors=True)
    trial = make_trial(scratch / "timm/workspace", photos, settings, Split(test=test, val=0), seed)
    _copy_images(trial, scratch / "timm/images")
    return trial


def _copy_images(trial: TrialFolder, folder: Path) -> None:
    root = Path(trial.spec().images_root)
    for image, label, part in trial.images()[["image", "label", "split"]].to_numpy():
        (folder / part / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(root / image, folder / part / label)


def _our_run(trial: TrialFolder) -> Run:
    loop = TrainingLoop(TrialData(trial), Worker(torch.device("cpu")))
    so_far = [0.0, *(loop.progress.train_seconds for _ in loop.epochs())]
    so_far.append(loop.progress.train_seconds)
    result = trial.result()
    assert result
    return Run(result.train_images / np.diff(so_far).min(), result.accuracy or 0.0)


def _timms_run(trial: TrialFolder, work: Path, workers: int) -> Run:
    spec = trial.spec()
    training = spec.training
    arguments = {
        "data-dir": work / "images",
        "val-split": "test",
        "model": spec.model.name,
        "img-size": spec.model.image_size,
        "num-classes": CLASSES,
        "device": "cpu",
        "workers": workers,
        "seed": spec.seed,
        "batch-size": training.batch_size,
        "opt": training.optimizer,
        "lr": training.lr,
        "weight-decay": training.weight_decay,
        "clip-grad": training.clip_norm,
        "epochs": training.max_epochs,
        "warmup-epochs": 0,
        "smoothing": 0,
        "output": work / "output",
    }
    command = [
        sys.executable,
        os.environ["TIMM_TRAIN"],
        "--pretrained",
        "--channels-last",
        "--sched-on-updates",
    ]
    command += BF16 * cpu_has_bf16()
    command += [f"--{key}={value}" for key, value in arguments.items() if value is not None]
    stock = {
        name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"
    }  # Longtail sets it
    finished = subprocess.run(command, capture_output=True, text=True, check=True, env=stock)
    rates = re.findall(r"\(100%\)\].*s, +([\d.]+)/s\)", finished.stderr)
    results = json.loads(finished.stdout.rpartition("--result")[2])
    last = max(results, key=lambda result: result["epoch"])
    return Run(max(map(float, rates)), last["validation"]["top1"])
