"""Trials that are at chance, cut short or diverged are marked wherever their figures go, and good ones are not."""

import re

import numpy as np
import pytest
from matplotlib.text import Text

import orchestrator
from orchestrator.analysis.results.learning import HeldOut, at_chance, below_probe, cut_short
from orchestrator.analysis.results.recipes import group_by_recipe
from orchestrator.analysis.results.study_results import read_results
from orchestrator.report.sections.comparison import comparison
from orchestrator.report.sections.paper_figures import figure_2a
from search_spaces.config.training import Schedule, Training
from storage.workspace.records import HistoryRow
from tests.servers import runs_in
from tests.support import write_images

VARIANTS = {
    "finished": {"training": {"max_epochs": 12, "schedule": {"kind": "cosine"}}},
    "failed": {"training": {"lr": 1e-9, "init": "zero", "optimizer": "sgd", "loss": {"use": "flat.py:Flat"}}},
    "unfinished": {"training": {"max_epochs": 1}},
    "diverged": {"training": {"loss": {"use": "flat.py:Late"}, "max_epochs": 12}},
}
LOSSES = """import torch
class Flat(torch.nn.Module):
    def __init__(self, counts):
        super().__init__()
        self.calls = 0
    def forward(self, scores, targets):
        return 0 * scores.sum()
class Late(Flat):
    def forward(self, scores, targets):
        self.calls += 1
        return torch.nn.functional.cross_entropy(scores, targets) * (1 if self.calls < 20 else torch.nan)
"""


@pytest.mark.slow
def test_the_mark_goes_wherever_the_figure_goes(study, command, tmp_path):
    (tmp_path / "flat.py").write_text(LOSSES)
    photos = write_images(tmp_path / "photos", [44] * 3)
    keys = {"collection": str(photos), "split": {"test": 12, "val": 10}, "variants": VARIANTS}
    file = study(
        {"a": {"grid": {"variant": list(VARIANTS)}}},
        dataset={"shape": "uniform", "classes": 3, "images": 16},
        **keys,
    )
    _, out, _ = command("run", file, "--in-process")
    command("table", file, "--baseline", "finished", "-o", tmp_path / "table.tex")
    report = tmp_path / "runs/study/report"
    assert list(orchestrator.results(file)["learning"]) == list(VARIANTS)

    page = re.sub(r"</t[dh]>", " ", (report / "index.html").read_text())
    tables = [(tmp_path / "table.tex").read_text(), (report / "tables/comparison.tex").read_text()]
    for word in VARIANTS:
        for text in (out, page, *(table.replace("{[}", "[") for table in tables)):
            rows = [line for line in text.splitlines() if re.search(rf"(^|[=>]|& ){word} .*\d\.\d", line)]
            assert re.findall(r"\[(\w+)\]", rows[0])[:1] == ([] if word == "finished" else [word]), text
    assert "Raise training.max_epochs" in out
    assert not any("*" in table.partition("midrule")[2].partition("bottomrule")[0] for table in tables)

    results = read_results(orchestrator.load_study(file))
    for block in (list(comparison(results))[1], next(figure_2a(results))):
        labels = {text.get_text() for text in block.figure.findobj(Text)}
        assert {label for label in labels if "Marked" in label} == {
            f"Marked: {word}" for word in list(VARIANTS)[1:]
        }
    _, runs = runs_in(f"sqlite:///{tmp_path}/runs/study/mlflow.db", "study")
    cells = {run.data.params["variant"]: run for run in runs if run.data.tags["longtail.kind"] == "cell"}
    for word, run in cells.items():
        assert run.data.tags["learning"] == word
        assert run.info.run_name.startswith(f"[{word}]") == (word != "finished")


def test_chance_is_judged_by_how_many_images_there_are():
    ten_of_ten = np.full(10, 10)
    assert at_chance([HeldOut(16, ten_of_ten)], 10).word == "failed"
    assert at_chance([HeldOut(16, 30 * ten_of_ten)], 10) is None
    assert at_chance([HeldOut(100, np.full(2, 2))], 2) is None


def test_far_below_a_probe_is_a_failure_but_neglecting_the_tail_is_a_result():
    assert below_probe(np.full(10, 38.7), np.full(10, 10), 89.3).word == "failed"
    assert below_probe(np.full(10, 78.0), np.full(10, 10), 89.3) is None
    assert below_probe(np.array([98, 97, 0, 0, 0, 0.0]), np.array([500, 500, 5, 5, 5, 5]), 90) is None


def test_a_schedule_that_has_run_its_course_is_finished():
    rising = [
        HistoryRow(train_loss=1, val_loss=2 - 0.2 * epoch, val_accuracy=10.0 * epoch) for epoch in range(8)
    ]
    assert cut_short(rising, Training(max_epochs=8), 10).word == "unfinished"
    assert cut_short(rising + rising[-1:] * 4, Training(max_epochs=12), 10) is None
    for schedule in (Schedule(kind="cosine"), Schedule(kind="step", milestones=(4, 6))):
        assert cut_short(rising, Training(max_epochs=8, schedule=schedule), 10) is None


def test_a_tail_that_is_not_learnt_yet_is_unfinished_though_the_accuracy_stands_still():
    history = [HistoryRow(train_loss=0.7, val_loss=loss, val_accuracy=22.0) for loss in (5.2, 4.2, 3.86, 3.8)]
    assert cut_short(history, Training(max_epochs=4), 40).word == "unfinished"
    assert cut_short(history, Training(max_epochs=4), 100) is None


@pytest.mark.usefixtures("without_mlflow", "without_page")
def test_each_size_may_have_its_own_limit_on_the_epochs(study, run_here):
    def recipes(*sizes_and_epochs):
        experiments = {
            f"e{number}": {
                "dataset": {"shape": "uniform", "classes": 2, "images": images},
                "training": {"max_epochs": epochs},
            }
            for number, (images, epochs) in enumerate(sizes_and_epochs)
        }
        file = study(experiments)
        run_here(file)
        return group_by_recipe(read_results(orchestrator.load_study(file)).points)

    (together,) = recipes((2, 2), (4, 1))
    assert list(together.learning_curves[2]) == [2, 4]
    assert len(recipes((2, 2), (2, 1))) == 2
