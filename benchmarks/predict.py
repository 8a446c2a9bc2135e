"""`longtail predict` on 12-megapixel JPEGs, against a plain DataLoader loop."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd

from benchmarks.measuring import report, run_module
from benchmarks.photos import write_photos

MODEL = "resnet18.a1_in1k"
TWELVE_MEGAPIXELS = (4000, 3000)
NAMES_PER_FILE = 8


def large_jpegs(scratch: Path, collection: Path | None) -> None:
    """Classify 400 files with an exported ResNet-18 at 224 pixels. They are 50 images, under eight names each."""
    work = scratch / "predict"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    study = {
        "collection": str(write_photos(scratch / "small", 5, 20, (400, 300))),
        "split": {"test": 1, "val": 3},
        "experiments": {"svm": {"method": "svm", "model": {"name": MODEL}}},
    }
    (work / "study.yaml").write_text(json.dumps(study))
    run_module("orchestrator", "run", work / "study.yaml", "--in-process", scratch=work)
    run_module("orchestrator", "export", work / "study.yaml", "svm", "-o", work / "model", scratch=work)
    for file in write_photos(scratch / "large", 5, 10, TWELVE_MEGAPIXELS).glob("*/*"):
        (work / "pile" / file.parent.name).mkdir(parents=True, exist_ok=True)
        for number in range(NAMES_PER_FILE):
            os.link(file, work / "pile" / file.parent.name / f"{number}-{file.name}")

    ours = run_module(
        "orchestrator", "predict", work / "model", work / "pile", "-o", work / "out.csv", scratch=work
    )
    theirs = run_module("benchmarks.plain_predict", work / "model", work / "pile", scratch=work)
    same = (pd.read_csv(work / "out.csv")["predicted"] == json.loads(theirs.output)).mean()
    details = f"ours {ours.seconds:.0f} s, theirs {theirs.seconds:.0f} s; the same class for {same:.0%}"
    report("predict, times faster than a DataLoader loop", theirs.seconds / ours.seconds, 2, details)
