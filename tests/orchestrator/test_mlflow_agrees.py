"""After any edits, the runs tagged `current` are the rows of `results.csv` and `searches.csv`.

To run it against a server of yours, set `LONGTAIL_TEST_MLFLOW` to its address.
"""

import copy
import os
import random
import secrets
import shutil
from collections import Counter

import pandas as pd
import pytest

import orchestrator
from storage.workspace.result_rows import MEASURED_COLUMNS
from tests.orchestrator.conftest import BASE
from tests.servers import runs_in

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_page", "one_thread")]

RATE = {"low": 0.001, "high": 0.1, "log": True}
FIRST = {
    "dataset": {"shape": "uniform", "classes": 3, "images": 4},
    "training": BASE["training"] | {"max_epochs": 5, "patience": None},
    "seeds": [0],
    "experiments": {
        "rate": {"search": {"trials": 3, "space": {"training.lr": RATE}}},
        "svm": {"method": "svm"},
    },
}


def search_of(study):
    return next(each["search"] for each in study["experiments"].values() if "search" in each)


def longer(study, images):
    study["training"]["max_epochs"] += 1


def wider(study, images):
    search_of(study)["space"]["training.lr"]["high"] *= 2
    search_of(study)["trials"] += 1


def narrower(study, images):
    search_of(study)["space"]["training.lr"]["low"] *= 3


def other_seeds(study, images):
    study["seeds"] = [0, 1] if study["seeds"] == [0] else [0]


def other_shots(study, images):
    study["report"] = {} if study.get("report") else {"shots": [3, 2]}


def other_remedy(study, images):
    study["experiments"]["svm"]["remedy"] = (
        "none" if study["experiments"]["svm"].get("remedy") == "ncm" else "ncm"
    )


def renamed_search(study, images):
    name = next(name for name, each in study["experiments"].items() if "search" in each)
    study["experiments"][f"{name}2"] = study["experiments"].pop(name)


def other_split(study, images):
    study["split"] = BASE["split"] | {"seed": study.get("split", {}).get("seed", 0) + 1}


def fewer_images(study, images):
    for file in sorted((images / "c0").iterdir())[:5]:
        file.unlink()


def back_to_the_first(study, images):
    study.clear()
    study.update(copy.deepcopy(FIRST))


EDITS = [
    longer,
    wider,
    narrower,
    other_seeds,
    other_shots,
    other_remedy,
    renamed_search,
    other_split,
    fewer_images,
    back_to_the_first,
]


def assert_agrees(runs, report):
    current = [run.data for run in runs if run.data.tags.get("current") == "true"]
    cells = {(run.params["experiment"], run.params["trial"]): run for run in current if "trial" in run.params}
    candidates = {run.tags["trial"]: run for run in current if "trial" not in run.params}
    results, searches = (
        pd.read_csv(report / name, dtype={"trial": str}) for name in ("results.csv", "searches.csv")
    )
    assert len(current) == len(results) + len(searches)
    for row in results.to_dict("records"):
        metrics = cells[row["experiment"], row["trial"]].metrics
        assert {name: metrics[name] for name in MEASURED_COLUMNS if name in metrics} == pytest.approx(
            {name: row[name] for name in MEASURED_COLUMNS if pd.notna(row.get(name))}
        )
    for row in searches.to_dict("records"):
        run = candidates[row["trial"]]
        figures = {name: row[name] for name in row if name.startswith("val_") or name == "epochs"}
        figures = {name: value for name, value in figures.items() if pd.notna(value)}
        assert {name: run.metrics[name] for name in figures} == pytest.approx(figures)
        assert not {"accuracy", "class_accuracy", "top1_error", "test_error"} & run.metrics.keys()
        assert (run.tags["winner"], run.tags["reason"]) == (str(row["chosen"]).lower(), row["reason"])
    searching = {
        run.info.run_id: run.info.run_name for run in runs if run.data.tags["longtail.kind"] == "search"
    }
    children = Counter(searching.get(run.data.tags.get("mlflow.parentRunId")) for run in runs)
    assert children - Counter({None: len(runs)}) == Counter("search " + searches["search"])


@pytest.mark.parametrize("seed", range(int(os.environ.get("LONGTAIL_TEST_SEEDS", 1))))
def test_mlflow_agrees_with_the_csv_files_after_any_edits(seed, study, images, tmp_path):
    images = shutil.copytree(images, tmp_path / "images")
    server, name = os.environ.get("LONGTAIL_TEST_MLFLOW"), f"edited-{secrets.token_hex(4)}"
    keys, tagged = copy.deepcopy(FIRST), 0
    for edit in [back_to_the_first, *random.Random(seed).sample(EDITS, len(EDITS))]:
        edit(keys, images)
        file = study(**keys, name=name, collection=str(images), workspace="runs", tracking_uri=server)
        assert orchestrator.run(file, in_process=True).exit_status == 0, edit
        client, runs = runs_in(server or f"sqlite:///{tmp_path}/runs/mlflow.db", name)
        assert_agrees(runs, tmp_path / "runs/report")
        assert sum("mine" in run.data.tags for run in runs) == tagged, edit
        for run in runs:
            if run.data.tags.get("current") == "true" and "mine" not in run.data.tags:
                client.set_tag(run.info.run_id, "mine", "yes")
                tagged += 1
