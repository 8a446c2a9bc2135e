"""An audit and a report, in Chromium."""

import shutil
import subprocess

import pandas as pd
import pytest

import orchestrator
from orchestrator.report.writing import write_report
from tests.orchestrator.browser import IN_BROWSER, cells_missing_from_print, press, save
from tests.orchestrator.finished import made_up
from tests.orchestrator.owner import TINY_FIT, write_scenes

pytestmark = IN_BROWSER


def test_audit_correct_by_keyboard_reload_save_and_fit_better(page, tmp_path):
    photos = write_scenes(tmp_path / "photos", [24, 16, 12, 8])
    wrong = {"c1/c0-0.jpg", "c2/c0-1.jpg", "c3/c1-0.jpg", "c0/c2-0.jpg", "c0/c3-0.jpg"}
    for name in wrong:
        (photos / name[3:5] / name[3:]).rename(photos / name)
    before = orchestrator.fit(photos, "model", **TINY_FIT)
    page.goto(f"file://{orchestrator.audit(photos, 'audit', **TINY_FIT).page}")
    for step in range(8):
        name = page.inner_text("#name")
        if name in wrong and page.inner_text("#accept-text") != f"Relabel as {name[3:5]}":
            page.keyboard.type(name[3:5])
        press(page, "Enter" if name in wrong else "Alt+k")
        if step == 3:
            page.reload()
            assert "Image 5 of" in page.inner_text("#progress")
    saved = dict(save(page, tmp_path / "corrections.csv"))
    assert {image: label for image, label in saved.items() if label != image[:2]} == {
        name: name[3:5] for name in wrong
    }
    after = orchestrator.fit(photos, "model", corrections="corrections.csv", **TINY_FIT)
    assert after.class_accuracy > before.class_accuracy + 5

    page.goto(f"file://{after.report}")
    assert page.inner_text("h2") == "The model"
    assert "Not available" not in page.inner_text("body")
    assert page.evaluate(
        "[document.body, ...document.querySelectorAll('.scroll')].every((box) => box.scrollWidth <= box.clientWidth)"
    )


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
@pytest.mark.parametrize("paper", ["A4", "Letter"])
def test_a_report_that_is_sent_alone_prints_every_cell_of_every_table(page, study, tmp_path, paper):
    labels = [f"Genus_with_a_long_name_species_{number:03}" for number in range(230)]
    rows = [
        (f"{label}/{image}.jpg", label)
        for number, label in enumerate(labels)
        for image in range(16 + number % 9)
    ]
    pd.DataFrame(rows, columns=["image", "label"]).to_csv(tmp_path / "m.csv", index=False)
    grid = {
        "training.lr": [0.1, 0.2],
        "training.sampling": ["natural", "uniform"],
        "dataset.head_classes": [9],
    }
    file = study({"a": {"grid": grid}}, collection="m.csv", split={"test": 5, "val": 2})
    write_report(made_up(file, lambda counts: 2 / counts))
    shutil.move(tmp_path / "runs/study/report/index.html", tmp_path / "alone.html")
    page.goto(f"file://{tmp_path}/alone.html")
    assert page.inner_text("h2") == "Comparison"
    assert page.evaluate("[...document.links].every((link) => /^(#|data:)/.test(link.getAttribute('href')))")
    assert cells_missing_from_print(page, tmp_path / "report.pdf", paper) == []
    printed = subprocess.check_output(["pdftotext", "-raw", tmp_path / "report.pdf", "-"], text=True)
    assert printed.count("species") == "".join(printed.split()).count("species") > len(labels)
