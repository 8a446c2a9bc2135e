"""An audit and a report, in Chromium."""

import orchestrator
from tests.orchestrator.browser import IN_BROWSER, press, save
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
