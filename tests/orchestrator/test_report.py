import base64
import html
import io
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

import orchestrator
from orchestrator.analysis.results import forecast
from orchestrator.analysis.results.collecting import collect_table
from orchestrator.analysis.results.learning import MARKS
from orchestrator.analysis.results.power_laws import fit_broken_law
from orchestrator.analysis.results.study_results import StudyResults
from orchestrator.analysis.triage.trust import judge_classes, share_with_interval
from orchestrator.planning.costs import estimate_costs
from orchestrator.report import paper_tables
from orchestrator.report.blocks import MissingBlock
from orchestrator.report.footnotes import FOOTNOTES, footnotes
from orchestrator.report.formatting import to_latex
from orchestrator.report.plots.scaling import plot_class_sizes
from orchestrator.report.sections.answers import four_answers
from orchestrator.report.sections.collect import forecast_blocks
from orchestrator.report.sections.model import the_answer
from orchestrator.report.sections.paper_figures import figure_2a, figure_5
from orchestrator.report.tables import ReportTables
from orchestrator.report.writing import write_report
from search_spaces.config.settings import Dataset
from search_spaces.config.study import Trust
from search_spaces.shapes.counts import class_counts
from tests.orchestrator.finished import made_up, planned

EVIL = "=<script>$\\frac{$"
SIZES = {"shape": "head_tail", "classes": 40, "head_classes": 10, "tail_images": 2}
SCALING = {"dataset": {"shape": "uniform", "classes": 40}, "grid": {"dataset.images": [2, 4, 8, 16]}}


@pytest.fixture
def listed(study, tmp_path):
    """A study on a manifest of 40 classes, without images."""
    labels = [EVIL, *(f"k{number:02}" for number in range(39))]
    table = pd.DataFrame(
        [(f"{n}/{i}.jpg", label) for n, label in enumerate(labels) for i in range(300 - n)],
        columns=["image", "label"],
    )
    table.to_csv(tmp_path / "m.csv", index=False)
    return lambda experiments, **keys: study(
        experiments, collection="m.csv", split={"test": 100, "val": 2}, **keys
    )


def answers_of(results):
    return [" ".join(block.paragraphs) for block in four_answers(results)]


def test_the_papers_accuracies_give_its_delta_columns():
    rows = paper_tables.published_head_tail_rows()
    delta = paper_tables.DELTA
    tail = paper_tables.tail_table(rows)
    head = paper_tables.head_table(rows)
    assert list(tail[delta].dropna().round(1)) == [-1.2, -4.5, -6.6, -0.4, -2.8, -8.5, -24.5, -7.8]
    # The paper prints −24.6 for the first, which its own inputs do not give.
    assert list(head[delta][:6].round(1)) == [-24.8, -12.7, -23.7, 35, -44.6, -32.5]
    assert list(head[delta][6:].round(1)) == [-7.5, -15, -12.8, 3.9, -38.3, -6.3]
    ratios = [0.01, 0.1, 1.01, 10.1, 0.01, 0.1, 1.01, 0.11, 1.11, 11.11, 0.11, 1.11]
    assert list(head["Head / tail images"].round(2)) == ratios


def test_the_broken_law_is_recovered():
    law = fit_broken_law(
        np.array(
            class_counts(Dataset(shape="power_law", head_classes=100, top_images=10**6, min_images=1000))
        )
    )
    assert (law.head_classes, law.head_exponent, law.tail_exponent) == pytest.approx(
        (100, -0.3472, -1.7135), rel=0.02
    )


@pytest.mark.slow
def test_every_figure_and_table_is_drawn_whatever_the_names_and_text_stays_text(listed, tmp_path):
    law = {"shape": "power_law", "head_classes": 10, "top_images": 16, "min_images": 2}
    experiments = {
        EVIL: {
            "dataset": {"shape": "uniform"},
            "grid": {"dataset.classes": [10, 40], "dataset.images": [2, 10, 20]},
        },
        "b": {
            "dataset": SIZES,
            "grid": {"dataset.head_images": [10, 20], "training.sampling": ["natural", "uniform"]},
        },
        "c": {"dataset": law, "grid": {"dataset.train_on": ["all", "head", "tail"]}},
        "d": {"dataset": SIZES | {"head_images": 20, "validate_on": "head"}},
    }
    results = made_up(listed(experiments, name=EVIL, workspace="w"), lambda counts: 0.8 * counts**-0.5)
    table = write_report(results)
    report = tmp_path / "w/report"
    page = (report / "index.html").read_text()
    for name in ("1", "2a", *"345678"):
        assert f'id="figure-{name}"' in page
        assert all((report / f"figures/figure-{name}.{kind}").exists() for kind in ("png", "pdf"))
    assert all(
        (report / f"tables/table-{number}.{kind}").exists() for number in "1234" for kind in ("csv", "tex")
    )
    assert page.count("<script>") == 1
    assert html.escape(EVIL) in page
    assert not re.search(r'(src|href)="(https?:)?//', page)
    assert not any(re.search(r'(^|,)"?=', file.read_text(), re.MULTILINE) for file in report.rglob("*.csv"))
    assert list(table["accuracy"]) == pytest.approx(
        [results.state.trials.results[trial].accuracy for trial in table["trial"]]
    )

    best, classes, images, head = answers_of(results)
    low, high = map(float, re.search(r"\(([\d.]+) to ([\d.]+)\)", images).groups())
    assert "With 20 training images in each of 10 classes" in best
    assert low < 10**0.5 < high
    assert "no verdict from one seed" in classes
    assert "changes by +0.0 points ¶: no verdict from one seed" in head


def test_with_two_seeds_the_answers_have_verdicts(listed):
    grid = {"dataset.classes": [10, 40], "dataset.images": [2, 20]}
    file = listed({"u": {"dataset": {"shape": "uniform"}, "grid": grid}}, seeds=[0, 1])
    results = made_up(file, lambda counts: 0.8 * counts**-0.5)
    classes, images = (block.paragraphs[0] for block in list(four_answers(results))[1:3])
    assert "not distinguishable" in classes
    assert "verdict" not in images


@pytest.mark.parametrize(
    ("val", "claim"), [(2, "it did best on validation"), (0, "no validation images chose it")]
)
def test_the_model_is_called_the_best_only_if_validation_images_chose_it(study, val, claim):
    experiments = {"last": {"training": {"select": "last"}, "grid": {"training.lr": [0.1, 0.01]}}}
    results = made_up(study(experiments, split={"test": 3, "val": val}), lambda counts: 0.8 * counts**-0.5)
    _, how_good, *_ = the_answer(results, ReportTables(results))
    assert claim in how_good.paragraphs[0]


def test_a_report_of_nothing_says_what_each_figure_needs(study, tmp_path):
    assert write_report(StudyResults(planned(study({"a": {}})))).empty
    page = (tmp_path / "runs/study/report/index.html").read_text()
    assert "0 of 1 cells have finished" in page
    assert "It needs head_tail fine-tunes" in page


def test_the_page_is_drawn_again_when_any_of_its_code_has_changed(study, tmp_path, monkeypatch):
    drawn = []

    def write_page(results, tables):
        results.plan.workspace.report_page.write("")
        drawn.append(True)

    package = Path(orchestrator.__file__).parent
    copy = shutil.copytree(package, tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr("orchestrator.report.writing.__file__", str(copy / "report/writing.py"))
    monkeypatch.setattr("orchestrator.report.page.write_page", write_page)
    results = StudyResults(planned(study({"a": {}})))
    write_report(results)
    write_report(results)
    assert len(drawn) == 1
    for name in ("report/plots/style.py", "analysis/triage/trust.py", "templates/report.css"):
        os.utime(copy / name, (0, 0))
        write_report(results)
    assert len(drawn) == 4


def test_published_numbers_stand_only_beside_the_papers_sizes():
    theirs = paper_tables.published_head_tail_rows()
    ours = theirs[:2].assign(Overall=1.0, **{"Tail classes": [990, 5]})
    beside = paper_tables.beside_published(ours, theirs, paper_tables.SIZE_COLUMNS)
    assert beside["Overall, published on eBird"].tolist() == pytest.approx([33.2, np.nan], nan_ok=True)


def test_a_forecast_finds_the_curve_and_spends_the_budget_on_the_rarest(listed):
    results = made_up(
        listed({"s": SCALING, "whole": {}}, collect={"budget": 10}), lambda counts: 0.8 * counts**-0.5
    )
    fitted = forecast.fit_forecast(results)
    low, high = fitted.accuracy(40).interval
    assert fitted.withheld_because is None
    assert low < 100 - 80 / 40**0.5 < high < low + 4
    table = collect_table(results, fitted)
    assert dict(zip(table["label"], table["add"], strict=True)) == {"k38": 4, "k37": 3, "k36": 2, "k35": 1}
    assert forecast.give_to_rarest(np.array([9, 1, 3]), 5).tolist() == [0, 4, 1]


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (lambda n: np.where(n < 16, 0.8 * n**-0.5, 0.5), "back-test missed"),
        (lambda n: 0.3 + 0 * n, "not distinguishable"),
        (lambda n: np.maximum(0.8 * n**-0.5, 0.2), "“whole” falls well short"),
    ],
)
def test_a_forecast_is_withheld_when_the_curve_does_not_hold(listed, error, reason):
    results = made_up(listed({"s": SCALING, "whole": {}}), error)
    tables = ReportTables(results)
    (block,) = forecast_blocks(results, tables.forecast, tables.collect)
    assert reason in block.paragraphs[0]
    assert tables.collect.empty


def test_no_images_are_asked_for_while_the_model_has_left_some_unused(listed):
    results = made_up(listed({"s": SCALING}), lambda counts: 0.8 * counts**-0.5)
    tables = ReportTables(results)
    assert tables.forecast.withheld_because is None
    assert tables.collect.empty
    unused = sum(300 - n - 102 - 16 for n in range(40))
    assert list(the_answer(results, tables))[-1].paragraphs[0].startswith(f"It did not train on {unused:,} ")


def test_the_answer_and_figure_2a_have_every_recipes_largest_dataset(listed):
    experiments = {
        "svm": SCALING | {"method": "svm"},
        "small": {"dataset": {"shape": "uniform", "classes": 40}, "grid": {"dataset.images": [2, 4]}},
        "large": {"dataset": {"shape": "uniform", "classes": 40, "images": 16}, "training": {"lr": 0.1}},
    }
    results = made_up(listed(experiments), lambda counts: 0.8 * counts**-0.5)
    assert re.findall(r"With (\d+) training", next(four_answers(results)).paragraphs[0]) == ["16"]
    (block,) = figure_2a(results)
    drawn = [list(line.get_xdata()) for line in block.figure.axes[0].lines if "classes" in line.get_label()]
    assert sorted(drawn) == [[2, 4], [2, 4, 8, 16], [16]]


def test_a_figure_of_one_dot_is_left_out(listed):
    uniform = {"dataset": {"shape": "uniform", "classes": 20, "images": 4}}
    results = made_up(
        listed({"a": {"dataset": SIZES | {"head_images": 10}}, "b": uniform}), lambda n: 0.5 / n
    )
    assert [type(block) for make in (figure_2a, figure_5) for block in make(results)] == [MissingBlock] * 2


def test_a_page_explains_each_mark_once_and_holds_the_files_that_it_cites(listed, tmp_path):
    write_report(made_up(listed({"s": SCALING}, workspace="w"), lambda counts: 0.8 * counts**-0.5))
    report = tmp_path / "w/report"
    page = (report / "index.html").read_text()
    assert page.count("‡") > page.count(FOOTNOTES["‡"]) == 1
    assert FOOTNOTES["§"] not in page
    assert FOOTNOTES["‡"] in (report / "tables/experiment-1.tex").read_text()
    for name in ("mistakes.csv", "results.csv"):
        held = re.search(rf'download="{name}" href="data:text/csv;base64,([^"]+)', page)[1]
        assert pd.read_csv(io.BytesIO(base64.b64decode(held))).equals(pd.read_csv(report / name))


def test_only_marks_get_footnotes():
    assert footnotes(["*.jpg", "a*b", "[30, 60]", "[wren]"]) == []
    found = footnotes(["+1.0 (0.5 to 1.5 §) *", "3.0 [failed, other code]"])
    assert [note.split()[0] for note in found] == ["*", "§", "[failed]", "[other"]
    assert all(f"[{word}]" in FOOTNOTES for word in MARKS.values())


def test_a_common_class_that_is_weak_gets_images_too(listed):
    results = made_up(listed({"whole": {}}), lambda counts: np.where(np.arange(40) == 3, 0.5, 0.02))
    table = collect_table(results, None)
    assert table["label"][0] == "k02"
    assert table["add"].sum() == forecast.collecting_budget(results)
    assert table["expected_gain"].isna().all()


FEW_CLASSES = {"dataset": {"shape": "uniform", "classes": 12}, "grid": {"dataset.images": [2, 4, 8, 16]}}
WHOLE = {"dataset": SIZES | {"head_classes": 20, "head_images": 16}}


def test_a_forecast_from_a_few_classes_passes_through_the_whole_collections_result(listed):
    def error(counts):
        return (0.4 if len(counts) == 12 else 0.9) * counts**-0.5

    results = made_up(listed({"s": FEW_CLASSES, "whole": WHOLE}), error)
    fitted = forecast.fit_forecast(results)
    whole = results.points[-1]
    assert fitted.withheld_because is None
    assert fitted.anchor.check.overshoot.value > 15
    assert fitted.accuracy(np.array(whole.subset.counts)).value == pytest.approx(whole.class_accuracy.value)
    low, high = fitted.accuracy(40).interval
    assert low < 100 - 90 / 40**0.5 < high < low + 8


def test_a_forecast_from_a_few_classes_is_withheld_unless_the_whole_collection_bears_it_out(listed):
    def error(counts):
        return 0.8 * counts**-0.5 if len(counts) == 12 else 0.4 + 0 * counts

    assert forecast.fit_forecast(made_up(listed({"s": FEW_CLASSES}), error)).withheld_because == "no_anchor"
    with_whole = made_up(listed({"s": FEW_CLASSES, "whole": WHOLE}), error)
    assert forecast.fit_forecast(with_whole).withheld_because == "no_lead"


def test_easy_classes_give_no_forecast_for_hard_ones_but_the_neediest_are_still_named(listed):
    def error(counts):
        return 0.3 * counts**-0.7 if len(counts) == 12 else 0.9 * counts**-0.5

    results = made_up(listed({"s": FEW_CLASSES, "whole": {}}), error)
    tables = ReportTables(results)
    assert tables.forecast.withheld_because == "easy_classes"
    assert tables.collect["label"][0] == "k38"
    assert tables.collect["expected_gain"].isna().all()


def test_no_class_is_promised_more_than_all_its_images(listed):
    results = made_up(listed({"s": SCALING, "whole": {}}), lambda counts: 0.8 * counts**-0.5)
    collect = ReportTables(results).collect
    assert (collect["recall"] + collect["expected_gain_high"]).between(0, 100 + 1e-9).all()
    assert len(collect)


def test_time_is_estimated_once_there_are_timings(listed):
    assert estimate_costs(planned(listed({"s": SCALING}), True)).timed == 0
    made_up(listed({"s": SCALING}), lambda counts: 0 * counts)
    costs = estimate_costs(planned(listed({"s": SCALING | {"grid": {"dataset.images": [16, 32]}}}), True))
    assert (costs.trials, costs.images_per_epoch, costs.seconds) == (1, 1280, 120)


@pytest.mark.parametrize("hits", [0, 12, 20])
def test_a_class_interval_is_clopper_and_pearsons_without_groups(hits):
    exact = (5 * hits, *(100 * end for end in binomtest(hits, 20).proportion_ci()))
    assert share_with_interval(np.arange(20), np.arange(20) < hits, np.ones(20), 1, 1) == pytest.approx(exact)
    # Pairs that always agree count as one image each.
    pairs = np.arange(40) // 2
    assert share_with_interval(pairs, pairs < hits, np.ones(40), 2, 2) == pytest.approx(exact, abs=1.5)


def test_precision_is_at_the_collections_frequencies():
    # A tenth of the common class is taken for the rare one, which is 9 times rarer: 10 true for 9 false.
    targets = np.repeat([0, 1, 2], [200, 200, 2])
    predicted = np.where(np.arange(402) < 20, 1, targets)
    table = judge_classes(
        targets, predicted, np.arange(402), np.array([900, 100, 100, 1]), Trust(recall=0.8, precision=80)
    )
    assert list(table["precision"][:2]) == pytest.approx([100, 100 * 100 / 190])
    assert np.isnan(table["recall"][3])
    assert list(table["verdict"]) == ["reliable", "unreliable", "too little evidence", "too little evidence"]


def test_latex_keeps_text_as_text():
    assert r"a\_b \textbackslash{}input\{x\} 5\% & 1,200 & $-$0.5 \\" in to_latex(
        pd.DataFrame([(r"a_b \input{x} 5%", 1200, -0.5)], columns=list("abc"))
    )


@pytest.mark.filterwarnings("error::UserWarning")
def test_classes_of_one_size_are_drawn_without_a_warning():
    counts = np.full(4, 10)
    (axes,) = plot_class_sizes(counts, fit_broken_law(counts), {}).axes
    assert axes.get_ylim() == pytest.approx((8, 12.5))
