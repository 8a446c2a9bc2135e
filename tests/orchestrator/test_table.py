"""`longtail table`, against numbers that are computed again from the stored scores."""

import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import orchestrator
from orchestrator.planning.loading import load_study
from orchestrator.report.plots.comparison_table import plot_table
from orchestrator.workflows.table import compare_studies
from tests.orchestrator.finished import made_up

VARIANTS = {
    "plain": {},
    "fo_cal": {"training.loss": "focal"},
    "50%": {"training.lr": 0.5},
    "ldam": {"training.loss": "ldam"},
}
GRID = {"variant": list(VARIANTS), "dataset.ratio": [10, 40]}


@pytest.fixture
def studies(study, tmp_path):
    """Two collections, on which `ldam` is clearly the best at ratio 40 alone."""

    def error(counts, spec):
        gain = 0.2 if spec.training.loss == "ldam" and spec.dataset.ratio == 40 else 0.0
        return 0.25 + 0.5 * counts**-0.5 - gain + 0.01 * np.sin(spec.seed + 7 * spec.training.lr)

    files = []
    for name, classes in (("birds", 12), ("fish", 9)):
        rows = [
            (f"{name}/{label}/{number}.jpg", f"k{label}") for label in range(classes) for number in range(200)
        ]
        pd.DataFrame(rows, columns=["image", "label"]).to_csv(tmp_path / f"{name}.csv", index=False)
        experiments = {"all": {"dataset": {"shape": "exponential", "top_images": 120}, "grid": GRID}}
        keys = {
            "collection": f"{name}.csv",
            "split": {"test": 60, "val": 2},
            "seeds": [0, 1, 2],
            "variants": VARIANTS,
        }
        files.append(study(experiments, f"{name}.yaml", **keys))
        made_up(files[-1], error, by_spec=True)
    return files


def from_scores(file, variant, ratio):
    """Return each seed's accuracy, and its accuracy on the classes of under 20 training images."""
    rows = orchestrator.results(file).query("variant == @variant and `dataset.ratio` == @ratio")
    found = []
    for trial in rows["trial"]:
        folder = file.parent / "runs" / file.stem / "trials" / trial
        images = pd.read_parquet(folder / "images.parquet").astype({"label": str})
        counts = images.query("split == 'train'")["label"].value_counts().sort_index()
        labels = images.query("split == 'test'")["label"]
        is_right = counts.index[load_file(folder / "scores.safetensors")["test"].argmax(axis=1)] == labels
        found.append(100 * np.array([is_right.mean(), is_right[labels.map(counts) < 20].mean()]))
    return np.array(found)


@pytest.mark.slow
def test_four_variants_by_two_collections_and_two_ratios(studies, command, tmp_path):
    options = [
        "--rows",
        "variant",
        "--columns",
        "study,ratio",
        "--baseline",
        "plain",
        "--metrics",
        "accuracy,few",
    ]
    for ending in ("tex", "md", "csv"):
        assert command("table", *studies, *options, "-o", tmp_path / f"table.{ending}")[0] == 0
    numbers = pd.read_csv(tmp_path / "table.csv").set_index(["variant", "study", "dataset.ratio"])
    latex = (tmp_path / "table.tex").read_text()
    markdown = (tmp_path / "table.md").read_text()
    lines = [line.split(" & ")[1:] for line in latex.partition("\\midrule\n")[2].splitlines()[:4]]
    for variant, line in zip(VARIANTS, lines, strict=True):
        for column, (file, ratio) in enumerate((file, ratio) for file in studies for ratio in (10, 40)):
            accuracy, few = from_scores(file, variant, ratio).T
            difference = accuracy.mean() - from_scores(file, "plain", ratio)[:, 0].mean()
            row = numbers.loc[variant, file.stem, ratio]
            assert row[["accuracy", "accuracy_std", "few_shot_accuracy"]].tolist() == pytest.approx(
                [accuracy.mean(), accuracy.std(ddof=1), few.mean()]
            )
            shown, change, _ = line[3 * column : 3 * column + 3]
            is_winner = (variant, ratio) == ("ldam", 40)
            assert re.findall(r"[\d.]+", shown) == [f"{accuracy.mean():.1f}", f"{accuracy.std(ddof=1):.1f}"]
            assert ("textbf" in shown, "*" in change, row["accuracy_is_best"]) == (is_winner,) * 3
            assert variant == "plain" or f"{abs(difference):.1f}" in change
            assert f"{accuracy.mean():.1f} ± {accuracy.std(ddof=1):.1f}" in markdown


def test_a_plot_has_a_line_for_each_variant_along_the_ratio(studies, command, tmp_path):
    comparison = compare_studies(
        [load_study(str(file)) for file in studies], "variant", "study,ratio", metrics="accuracy"
    )
    for axes, file in zip(plot_table(comparison).axes, studies, strict=True):
        assert axes.get_title() == file.stem
        assert [line.get_label() for line in axes.lines] == list(VARIANTS)
        for line in axes.lines:
            means = [from_scores(file, line.get_label(), ratio)[:, 0].mean() for ratio in (10, 40)]
            assert line.get_xydata() == pytest.approx(np.column_stack([(10, 40), means]))
    (tmp_path / "runs/birds").rename(tmp_path / "moved")
    for ending, start in (("pdf", b"%PDF"), ("png", b"\x89PNG")):
        output = tmp_path / f"plot.{ending}"
        options = ["--workspace", tmp_path / "moved", "--where", "ratio=40", "-o", output]
        assert command("table", studies[0], *options)[0] == 0
        assert output.read_bytes().startswith(start)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_its_latex_compiles(studies, tmp_path):
    orchestrator.table(*studies, columns="study,ratio", baseline="50%", output=tmp_path / "table.tex")
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "paper.pdf").stat().st_size


def test_unlike_cells_never_share_a_place_and_other_test_images_give_no_difference(studies, command):
    status, _, err = command("table", *studies, "--rows", "variant", "--columns", "study")
    assert (status, "dataset.ratio" in err) == (2, True)
    assert "Did you mean plain" in command("table", studies[0], "--columns", "ratio", "--baseline", "plan")[2]
    across = orchestrator.table(
        *studies, rows="study", baseline="birds", where={"variant": "ldam", "ratio": 40}
    )
    assert list(across["study"]) == ["birds", "fish"]
    assert across["accuracy_difference"].isna().all()
    assert not across["accuracy_is_best"].any()


def test_without_rows_each_unlike_cell_gets_one(studies):
    assert list(orchestrator.table(*studies))[:3] == ["variant", "study", "dataset.ratio"]
    assert len(orchestrator.table(*studies)) == 16
    assert list(orchestrator.table(studies[0], where={"ratio": 40}))[:2] == ["variant", "seeds"]


def test_report_shots_moves_the_bounds(studies):
    moved = orchestrator.load_study(studies[0], overrides={"report.shots": [200, 121]})
    rows = orchestrator.results(moved)
    assert rows["many_shot_accuracy"].isna().all()
    assert list(rows["few_shot_accuracy"]) == pytest.approx(list(rows["accuracy"]))
