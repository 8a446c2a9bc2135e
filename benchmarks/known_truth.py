"""`python -m benchmarks.known_truth TASKS WORK [NAME...]`: what `fit` and `predict` say, against what is true.

TASKS has a folder for each collection. In it, `train` is the collection, and `held-out` has a folder for each class.
`unseen`, if it is there, has images of other classes, and `overrides.json` has keys for `--set`. One table shows
both kinds of error: saying too much, as a broken promise does, and withholding what could have been given.
"""

import argparse
import json
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd

import orchestrator
from orchestrator.analysis.statistics.intervals import HeldOutGroups, clopper_pearson
from orchestrator.cli.init import write_study
from orchestrator.workflows.run import plan_without_running
from search_spaces.shapes.subsets import rows_and_targets_tested
from storage.runtime import ACCEPT

PRECISION = 0.95
WORTH_TRIAGE = 30


def best_threshold(probability: pd.Series, is_right: pd.Series) -> float:
    """Give the largest share that one threshold could have accepted, in hindsight."""
    hits = is_right.to_numpy()[np.argsort(-probability.to_numpy(), kind="stable")].cumsum()
    accepted = np.arange(1, len(hits) + 1)
    return float(100 * accepted[hits >= PRECISION * accepted].max(initial=0) / len(hits))


def measure(task: Path) -> dict[str, float]:
    """Fit in the current folder, and triage the held-out images."""
    keys = task / "overrides.json"
    overrides = json.loads(keys.read_text()) if keys.exists() else {}
    fitted = orchestrator.fit(task / "train", "model", workspace="fit", overrides=overrides)
    table = orchestrator.predict("model", task / "held-out", triage=True, workspace="fit")
    labels = table["image"].str.partition("/")[0]
    is_right, is_accepted = table["predicted"] == labels, table["decision"] == ACCEPT
    hits, misses = int((is_accepted & is_right).sum()), int((is_accepted & ~is_right).sum())
    row = {
        "groups": fitted.groups if fitted.grouped_by else None,
        "random": fitted.ungrouped_class_accuracy,
        "stated": fitted.class_accuracy,
        "expected": table.attrs.get("expected_accuracy"),
        "real": 100 * is_right.groupby(labels).mean().mean(),
        "accepted": 100 * is_accepted.mean(),
        "best": best_threshold(table["probability"], is_right),
        "precision": 100 * hits / (hits + misses) if hits + misses else None,
        "precision_high": clopper_pearson(hits, misses)[1],
    }
    if (task / "unseen").exists():
        unseen = orchestrator.predict("model", task / "unseen", triage=True, workspace="fit")
        row["unseen_pass"] = (
            100 * ((unseen["decision"] == ACCEPT) | (unseen.get("held_back") == "true")).mean()
        )
    return {name: np.nan if value is None else value for name, value in row.items()}


def check_study(task: Path) -> dict[str, float]:
    """Count the cells of the study that `init` writes, and those that are short or could have no interval."""
    Path("study.yaml").unlink(missing_ok=True)
    write_study(
        str(task / "train"), "study.yaml", template=None, for_cpu=True, overrides=(), annotations_only=False
    )
    state = plan_without_running(orchestrator.load_study("study.yaml", workspace="runs/study"))
    collection = state.plan.collection
    groups = HeldOutGroups(collection.table, collection.index.is_tested)
    tested = [
        rows_and_targets_tested(cell.trial.index, cell.trial.subset)[0]
        for cell in state.cells()
        if cell.trial
    ]
    estimates = [groups.accuracy(rows, {0: rows % 2 == 0}, np.ones(len(rows))) for rows in tested]
    return {
        "cells": len(state.cells()),
        "short": sum(state.status(cell).name == "short" for cell in state.cells()),
        "no_interval": sum(not estimate.uncertainty.has_enough_groups for estimate in estimates),
    }


def summarise(table: pd.DataFrame) -> dict[str, float]:
    errors = table["expected"] - table["real"]
    shares = (table["accepted"] / table["best"])[table["best"] >= WORTH_TRIAGE]
    return {
        "mean error": errors.abs().mean(),
        "most too high": errors.max(),
        "mean percent of the best threshold": 100 * shares.mean(),
        "least": 100 * shares.min(),
        "lowest upper end of a precision": table["precision_high"].min(),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    tasks, rows = arguments.tasks.resolve(), {}
    for name in arguments.names or sorted(task.name for task in tasks.iterdir()):
        (arguments.work / name).mkdir(parents=True, exist_ok=True)
        with chdir(arguments.work / name):
            rows[name] = measure(tasks / name) | check_study(tasks / name)
    measured = pd.DataFrame.from_dict(rows, orient="index")
    print(measured.to_string(float_format="{:.1f}".format, na_rep=""))
    print(pd.Series(summarise(measured)).to_string(float_format="{:.1f}".format))
