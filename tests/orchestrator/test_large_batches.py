"""The report's section on batch sizes and warm-ups, from real trials."""

import statistics
import typing

import pandas as pd
import pytest

from orchestrator.report.plots.large_batches import WARMUPS
from search_spaces.config.training import Training


def test_every_kind_of_warm_up_can_be_drawn():
    assert set(WARMUPS) == set(typing.get_args(typing.get_type_hints(Training)["warmup"]))


@pytest.mark.usefixtures("without_mlflow")
def test_batch_sizes_are_compared_by_the_median_of_the_last_five_epochs(study, command, tmp_path):
    experiment = {
        "dataset": {"shape": "uniform", "classes": 2, "images": 8},
        "training": {"select": "last5", "max_epochs": 5, "warmup": "from_zero", "warmup_epochs": 1},
        "grid": {"training.batch_size": [4, 8]},
    }
    status, _, err = command("run", study({"batches": experiment}, workspace="w"), "--in-process")
    assert status == 0, err

    medians = [
        statistics.median(pd.read_csv(tmp_path / f"w/trials/{trial}/history.csv")["test_error"])
        for trial in pd.read_csv(tmp_path / "w/report/results.csv", dtype=str)["trial"]
    ]
    table = pd.read_csv(tmp_path / "w/report/tables/top1-error.csv")
    assert list(table["Batch"]) == [4, 8]
    assert list(table["Top-1 error (%)"]) == pytest.approx(medians, abs=0.01)
    assert set(table["Note"]) == {"fewer than 5 runs"}
    assert (tmp_path / "w/report/figures/batch-size.png").exists()
    assert (tmp_path / "w/report/figures/warm-up.png").exists()
