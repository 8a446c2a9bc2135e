"""Where a search puts its candidates, who uses its winner, and how it is shown. The test gives the results."""

import json
import math

import pandas as pd
import pytest

import orchestrator
from orchestrator.execution.capacity import Capacity
from orchestrator.execution.scheduler import Scheduler
from storage.workspace.records import HistoryRow
from tests.orchestrator.finished import finish_trial, planned
from tests.servers import runs_in

SPACE = {"training.lr": {"low": 1e-4, "high": 0.1, "log": True}}
SMALL = {"shape": "uniform", "classes": 2, "images": 3}


def searched(file, best_rate, only=()):
    """Run a study whose validation accuracy falls smoothly with the distance from the best rate."""
    state = planned(file)
    scheduler = Scheduler(state.only(only), Capacity(slots=1, cpus=1, most_workers=1), lambda event: None)
    while job := scheduler.next_job():
        accuracy = 90 - 10 * math.log10(job.folder.spec().training.lr / best_rate) ** 2
        job.folder.write_history([HistoryRow(epoch=1, val_loss=1.0, val_accuracy=accuracy)])
        finish_trial(job.folder, accuracy)
        scheduler.job_ended(job.folder.id)
    return state


def rates_of(search):
    return [candidate.searched["training.lr"] for candidate in search.candidates]


def test_the_first_candidates_are_evenly_spread_and_the_later_ones_close_in(study):
    (search,) = searched(study({"a": {"search": {"trials": 8, "space": SPACE}}}), 0.004).searches()
    assert sorted(map(math.log10, rates_of(search)[:4])) == pytest.approx(
        [-3.625, -2.875, -2.125, -1.375], abs=1e-3
    )
    assert abs(math.log10(search.winner().searched["training.lr"] / 0.004)) < 0.1
    assert search.keys_at_an_edge() == []


def test_a_winner_at_an_edge_is_named(study):
    (search,) = searched(study({"a": {"search": {"trials": 5, "space": SPACE}}}), 0.5).searches()
    assert search.keys_at_an_edge() == ["training.lr"]


def test_other_experiments_use_the_winner(study, command):
    follower = {
        "use_winner_of": "rate",
        "dataset": SMALL,
        "grid": {"dataset.images": [3, 5], "method": ["finetune", "svm"]},
    }
    file = study(
        {"later": follower, "rate": {"dataset": SMALL, "search": {"trials": 4, "space": SPACE}}}, seeds=[0, 1]
    )
    costs = json.loads(command("plan", file, "--json")[1])["costs"]
    assert (costs["later"]["trials"], costs["rate"]["trials"]) == (8, 5)
    state = searched(file, 0.004, only=["later"])
    (search,) = state.searches()
    tuned = [cell for cell in state.only(["later"]).cells() if cell.settings.method == "finetune"]
    assert [cell.trial.spec.training.lr for cell in tuned] == [search.winner().searched["training.lr"]] * 4
    assert {state.status(cell).name for cell in state.cells()} == {"done"}


@pytest.mark.parametrize(
    ("follower", "message"),
    [
        ({"use_winner_of": "rat"}, "Did you mean rate?"),
        ({"use_winner_of": "plain"}, "has no search"),
        ({"use_winner_of": "rate"}, "one for each value of training.batch_size"),
        ({"use_winner_of": "rate", "grid": {"training.batch_size": [4], "training.lr": [0.1]}}, "grid too"),
    ],
)
def test_a_winner_that_cannot_be_used_is_refused(study, command, follower, message):
    rate = {"search": {"space": SPACE}, "grid": {"training.batch_size": [4, 8]}}
    status, _, err = command("plan", study({"plain": {}, "rate": rate, "later": follower}))
    assert (status, message in err) == (2, True)


@pytest.mark.slow
def test_mlflow_leads_from_a_cell_to_its_model_and_from_a_search_to_its_winner(
    study, command, tmp_path, images
):
    experiments = {
        "rate": {"search": {"trials": 3, "space": SPACE}},
        "svm": {"method": "svm", "remedy": "ncm", "svm": {"patience": None}},
    }
    file = study(experiments, dataset={"shape": "uniform", "classes": 4, "images": 6})
    assert command("run", file, "--in-process")[0] == 0
    workspace = tmp_path / "runs/study"
    tuned, svm = orchestrator.results(file).to_dict("records")
    client, runs = runs_in(f"sqlite:///{workspace}/mlflow.db", "study")

    def of_kind(kind):
        return [run for run in runs if run.data.tags["longtail.kind"] == kind]

    candidates = pd.read_csv(workspace / "report/searches.csv")
    (parent,) = of_kind("search")
    children = {
        run.info.run_name: run.data.tags["winner"]
        for run in runs
        if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id
    }
    assert children == {
        f"lr={rate}": str(chosen).lower() for rate, chosen in candidates[["training.lr", "chosen"]].to_numpy()
    }
    assert candidates["val_loss"].notna().all()
    assert sorted(candidates["stopped_by"]) == ["end", "end", "pruning"]

    trials = {run.data.tags["trial"]: run for run in of_kind("trial")}
    chosen = json.loads((workspace / "trials" / svm["trial"] / "result.json").read_text())
    assert [trials[svm["trial"]].data.metrics[key] for key in ("penalty", "val_accuracy")] == [
        chosen["penalty"],
        chosen["val_accuracy"],
    ]

    cells = {run.data.params["experiment"]: run for run in of_kind("cell")}
    cell = cells["rate"]
    seconds = json.loads((workspace / "trials" / tuned["trial"] / "result.json").read_text())["timings"][
        "seconds"
    ]
    assert [point.step for point in client.get_metric_history(cell.info.run_id, "val_loss")] == [1, 2, 3]
    assert cell.info.end_time - cell.info.start_time == pytest.approx(1000 * seconds, abs=2)
    assert trials[tuned["trial"]].info.run_id in cell.data.tags["mlflow.note.content"]
    assert "model" in [artifact.path for artifact in client.list_artifacts(cell.info.run_id)]

    file.unlink()
    with open(
        client.download_artifacts(cells["svm"].info.run_id, "export-command.txt", str(tmp_path))
    ) as text:
        arguments = text.read().split()[1:-1]
    assert command(*arguments, tmp_path / "model")[0] == 0
    expected = pd.read_csv(workspace / svm["predictions"]).set_index("image")["predicted"]
    predicted = orchestrator.predict(tmp_path / "model", images).set_index("image")["predicted"]
    assert predicted[expected.index].tolist() == expected.tolist()
