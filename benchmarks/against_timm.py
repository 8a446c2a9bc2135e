"""An epoch here and in timm's training script. That is no part of timm's package, so `TIMM_TRAIN` gives its path."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.measuring import report
from benchmarks.photos import write_photos
from benchmarks.trials import make_trial
from search_spaces.config.settings import Dataset, Model, Settings
from search_spaces.config.study import Split
from search_spaces.config.training import Schedule, Training
from storage.workspace.trial_folder import TrialFolder
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.worker import Worker, cpu_has_bf16

CLASSES = 10
IMAGES_PER_CLASS = 16
EPOCHS = 3
RATES = {"inception_v3": 3e-4, "resnet18.a1_in1k": 3e-3}
BF16 = ["--amp", "--amp-dtype", "bfloat16"]


class Run(NamedTuple):
    """Training images a second, in the fastest epoch, and the accuracy on held-out images."""

    rate: float
    accuracy: float


def epochs(scratch: Path, collection: Path | None) -> None:
    """Fine-tune from published weights, with the same images, optimizer and batches on both sides."""
    script = os.environ.get("TIMM_TRAIN")
    if not script:
        print("An epoch against timm: not measured, since TIMM_TRAIN does not name its train.py")
        return
    photos = collection or write_photos(scratch / "photos-10x30", CLASSES, 30, (500, 375))
    work = scratch / "timm"
    dataset = Dataset(shape="uniform", classes=CLASSES, images=IMAGES_PER_CLASS)
    for name, rate in RATES.items():
        training = Training(
            optimizer="adamw", lr=rate, schedule=Schedule(kind="cosine"), max_epochs=EPOCHS, select="last"
        )
        shutil.rmtree(work, ignore_errors=True)
        settings = Settings(dataset=dataset, model=Model(name=name), training=training)
        trial = make_trial(work / "workspace", photos, settings, Split(test=10, val=0))
        _copy_images(trial, work / "images")
        ours = _our_run(trial)
        runs = {
            " ".join(options): _timms_run(script, name, work, options)
            for options in ([*BF16 * cpu_has_bf16(), "--workers", workers] for workers in ("1", "2"))
        }
        options = max(runs, key=lambda options: runs[options].rate)
        theirs = runs[options]
        details = (
            f"{ours.rate:.1f} against {theirs.rate:.1f} images a second with {options}; "
            f"accuracy {ours.accuracy:.0f} against {theirs.accuracy:.0f}"
        )
        report(
            f"An epoch of {name}, times the rate of timm's train.py", ours.rate / theirs.rate, 1.3, details
        )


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
    return Run(CLASSES * IMAGES_PER_CLASS / np.diff(so_far).min(), result.accuracy or 0.0)


def _timms_run(script: str, name: str, work: Path, options: list[str]) -> Run:
    arguments = {
        "data-dir": work / "images",
        "val-split": "test",
        "model": name,
        "num-classes": CLASSES,
        "device": "cpu",
        "batch-size": 32,
        "opt": "adamw",
        "lr": RATES[name],
        "epochs": EPOCHS,
        "warmup-epochs": 0,
        "smoothing": 0,
        "output": work / "output",
    }
    command = [sys.executable, script, "--pretrained", "--channels-last", "--sched-on-updates", *options]
    command += [f"--{key}={value}" for key, value in arguments.items()]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    rates = re.findall(r"\(100%\)\].*s, +([\d.]+)/s\)", finished.stderr)
    results = json.loads(finished.stdout.rpartition("--result")[2])
    last = max(results, key=lambda result: result["epoch"])
    return Run(max(map(float, rates)), last["validation"]["top1"])
