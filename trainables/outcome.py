"""What a trial leaves behind when it ends."""

import platform
import time
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import numpy as np
import pandas as pd

from search_spaces.trials import TrialSpec
from storage.workspace.layout import TrialFolder
from trainables.backbones.weights import State
from trainables.inference.model_folder import save_model
from trainables.metrics import class_names, overall_metrics, predict_among, targets_of
from trainables.worker import Worker

PACKAGES = ("longtail-sweep", "torch", "torchvision", "timm", "numpy", "pillow")


@dataclass(frozen=True)
class Selected:
    """The weights that validation chose, and their scores."""

    state: State
    val: np.ndarray
    test: np.ndarray


def versions() -> dict[str, str]:
    """Name the versions that can change a number."""
    found = {name: one.version for name in PACKAGES for one in metadata.distributions(name=name)}
    return {"python": platform.python_version(), **found}


def write_outcome(
    folder: TrialFolder,
    spec: TrialSpec,
    images: pd.DataFrame,
    selected: Selected | None,
    result: dict[str, Any],
    worker: Worker,
) -> None:
    """Write the model, the scores and the predictions, and `result.json` last."""
    classes = class_names(images)
    metrics: dict[str, float] = {}
    if selected:
        test = images[images["split"] == "test"]
        predictions = test[["image", "label"]].assign(
            predicted=np.array(classes)[predict_among(selected.test)]
        )
        save_model(
            folder.model, selected.state, spec.model, classes, {"trial": spec.id, "method": spec.method}
        )
        folder.write_scores({"val": selected.val, "test": selected.test}, predictions)
        metrics = overall_metrics(selected.test, targets_of(images, "test"))
    sizes = {"classes": len(classes), "train_images": int((images["split"] == "train").sum())}
    about = {"finished": time.time(), "versions": versions(), "hardware": worker.hardware()}
    folder.finish({"outcome": "complete"} | metrics | result | sizes | about)
