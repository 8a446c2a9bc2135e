"""The review page and the report, in Chromium."""

import shutil

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import orchestrator
from orchestrator.curation.review_page import Review, ReviewItem, write_review_page
from storage.collection.corrections import read_corrections
from storage.fs.paths import StoragePath
from storage.progress import ignore_progress
from tests.orchestrator.owner import TINY_FIT, scene, write_scenes

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
EVIL = '=</script><img src=x onerror="alert(1)">, é'

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, tmp_path, monkeypatch):
    """A window of 1,100 pixels. A script's error, a dialog or a request to the network fails the test."""
    monkeypatch.chdir(tmp_path)
    problems = []
    with browser.new_context(viewport={"width": 1100, "height": 800}, offline=True) as context:
        opened = context.new_page()
        opened.on("pageerror", lambda error: problems.append(error))
        opened.on("dialog", lambda dialog: problems.append(dialog) or dialog.dismiss())
        opened.on("request", lambda request: request.url.startswith("http") and problems.append(request))
        yield opened
    assert problems == []


def save(page, file):
    with page.expect_download() as download:
        page.keyboard.press("Control+s")
    assert download.value.suggested_filename == "corrections.csv"
    download.value.save_as(file)
    return read_corrections(StoragePath(str(file)))[["image", "label"]].to_numpy().tolist()


def open_items(page, folder, items, classes):
    scene(0, 0).save(folder / "a.jpg")
    items = [ReviewItem(url=str(folder / "a.jpg"), reason="", **item) for item in items]
    labelled = pd.DataFrame({"url": [], "label": []}, dtype=str)
    review = Review(kind="audit", items=items, classes=classes, labelled=labelled)
    write_review_page(StoragePath(str(folder)), review, ignore_progress)
    page.goto((folder / "index.html").as_uri())


def test_audit_correct_by_keyboard_reload_save_and_fit_better(page, tmp_path):
    photos = write_scenes(tmp_path / "photos", [24, 16, 12, 8])
    wrong = {"c1/c0-0.jpg", "c2/c0-1.jpg", "c3/c1-0.jpg", "c0/c2-0.jpg", "c0/c3-0.jpg"}
    for name in wrong:
        (photos / name[3:5] / name[3:]).rename(photos / name)
    before = orchestrator.fit(photos, "model", **TINY_FIT)
    page.goto(f"file://{orchestrator.audit(photos, 'audit', **TINY_FIT).page}")
    for step in range(8):
        assert (
            page.evaluate(
                "Promise.all([...document.images].map((image) => image.decode())).then((all) => all.length)"
            )
            >= 8
        )
        name = page.inner_text("#name")
        if name in wrong and f"Suggested {name[3:5]}" not in page.inner_text("#classes"):
            page.keyboard.type(name[3:5])
        page.keyboard.press("Enter" if name in wrong else "ArrowDown")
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


def test_typing_groups_undo_and_text_that_stays_text(page, tmp_path):
    items = [
        {"image": f"{EVIL}{number}", "label": "owl", "suggested": EVIL, "group": str(number // 3)}
        for number in range(7)
    ]
    open_items(page, tmp_path, items, ["owl", "Grèbe_huppé", "__proto__", EVIL])
    assert page.inner_text("#name") == f"{EVIL}0"
    page.click("#members img >> nth=1")
    page.keyboard.press("Shift+Enter")
    assert page.inner_text("#name") == f"{EVIL}2"
    page.keyboard.type("grebe h")
    page.keyboard.press("Enter")
    page.keyboard.type("ow")
    page.keyboard.press("ArrowDown")
    assert page.inner_text("[aria-selected=true]") == "New class: ow"
    for key in ("Enter", "ArrowRight", "Delete", "Enter", "Control+z"):
        page.keyboard.press(key)
    page.reload()
    labels = {0: EVIL, 1: EVIL, 2: "Grèbe_huppé", 3: "ow", 5: ""}
    assert save(page, tmp_path / "c.csv") == [[f"{EVIL}{number}", label] for number, label in labels.items()]
    assert not any(line.lstrip('"').startswith("=") for line in (tmp_path / "c.csv").read_text().splitlines())


def test_a_large_page_holds_only_what_it_shows(page, tmp_path):
    classes = [f"class {number}" for number in range(2000)]
    items = [
        {"image": f"{number}.jpg", "suggested": classes[number % 2000], "group": ""} for number in range(5000)
    ]
    open_items(page, tmp_path, items, classes)
    page.keyboard.type("1999")
    assert page.evaluate("document.querySelectorAll('*').length") < 150
    page.keyboard.press("Enter")
    assert save(page, tmp_path / "c.csv") == [["0.jpg", "class 1999"]]
