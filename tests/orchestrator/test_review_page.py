"""The review page in Chromium: it records what a person saw and chose, and nothing else."""

import random
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

import orchestrator
from orchestrator.curation.review_page import Review, ReviewItem, write_review_page
from storage.collection.corrections import read_corrections
from storage.fs.paths import StoragePath
from storage.progress import ignore_progress
from tests.orchestrator.browser import IN_BROWSER, click, press, save
from tests.orchestrator.owner import TINY_FIT, scene, write_scenes

EVIL = '=</script><img src=x onerror="alert(1)">, é'
CLASSES = ["owl", "hawk", "jay"]

pytestmark = IN_BROWSER


def open_items(page, items, kind="audit", classes=CLASSES, first=0):
    """Make a page of as many photographs, whose items have these keys besides the usual ones."""
    folder = Path.cwd()
    usual = {"label": "owl" if kind == "audit" else "", "suggested": "hawk", "reason": "", "group": ""}
    for number in range(min(len(items), 30)):
        scene(0, first + number).save(f"{number}.jpg")
    made = [
        ReviewItem(**{"image": f"{number}.jpg", "url": f"{folder}/{number % 30}.jpg", **usual, **item})
        for number, item in enumerate(items)
    ]
    write_review_page(
        StoragePath(f"{folder}/page"), Review(kind=kind, items=made, classes=classes), ignore_progress
    )
    page.goto((folder / "page/index.html").as_uri())


def test_shift_enter_takes_only_the_images_that_were_seen_and_ticked(page):
    open_items(page, [{}] * 30)
    page.keyboard.type("stoat")
    press(page, "Shift+Enter")
    page.click("#members button >> nth=1")
    press(page, "Shift+Enter", "Control+a")
    page.add_style_tag(content="#members button:nth-child(n + 2) { translate: 0 300px }")
    press(page, "Shift+Enter")
    assert save(page) == [["0.jpg", "stoat"], *([f"{number}.jpg", "hawk"] for number in range(1, 5))]


def test_all_of_the_page_lies_in_the_window(page):
    open_items(page, [{"candidates": ("jay", "x" * 300)}] * 30)
    bottoms = page.evaluate(
        "[...document.querySelectorAll('main *')].map((each) => each.getBoundingClientRect().bottom)"
    )
    assert max(bottoms) <= 657


@pytest.mark.parametrize(
    ("button", "progress"),
    [("save", "2 of 3. 1"), ("skip", "3 of 3. 1"), ("back", "1 of 3. 1"), ("undo", "1 of 3. 0")],
)
def test_enter_presses_the_button_that_has_the_focus(page, button, progress):
    open_items(page, [{}] * 3)
    press(page, "Enter")
    page.focus(f"#{button}")
    press(page, "Enter")
    assert page.inner_text("#progress") == f"Image {progress} decided."


def test_a_double_click_decides_once_and_the_buttons_never_move(page):
    open_items(page, [{}, {"suggested": "a very long name " * 20}, {}])
    places = [page.locator(button).bounding_box() for button in ("#accept", "#drop")]
    page.wait_for_timeout(400)
    page.dblclick("#accept")
    assert page.inner_text("#progress") == "Image 2 of 3. 1 decided."
    assert [page.locator(button).bounding_box() for button in ("#accept", "#drop")] == places
    page.click("#back")
    assert [page.locator(button).bounding_box() for button in ("#accept", "#drop")] == places
    page.wait_for_timeout(400)
    page.evaluate("[0, 1].forEach(() => accept.dispatchEvent(new MouseEvent('click', { detail: 1 })))")
    assert save(page) == [["0.jpg", "hawk"]]


def test_keys_that_edit_or_scroll_decide_nothing(page):
    open_items(page, [{}] * 3)
    page.keyboard.type("j")
    press(page, "ArrowLeft", "Delete", "Delete", "Backspace", "ArrowDown", "ArrowDown", "PageDown", "End")
    assert page.inner_text("#progress") == "Image 1 of 3. 0 decided."


def test_the_button_says_what_it_will_record(page):
    open_items(
        page, [{"suggested": "owl", "candidates": ("hawk",)}, {}, {"suggested": "", "candidates": ("jay",)}]
    )
    said = [page.inner_text("#accept-text")]
    press(page, "Enter", "Alt+k")
    said.append(page.inner_text("#accept-text"))
    press(page, "Enter", "ArrowLeft")
    said.append(page.inner_text("#accept-text"))
    press(page, "Enter")
    assert said == ["Keep owl", "Choose a class", "As decided: Keep owl"]
    assert save(page) == [["0.jpg", "owl"], ["1.jpg", "owl"]]


def test_a_mouse_can_choose_any_class(page):
    open_items(page, [{"candidates": ("hawk", "jay")}] * 2, kind="review")
    click(page, "#classes button >> nth=1")
    assert page.inner_text("#last") == "Just decided: Label as jay."
    page.click("#search")
    assert page.locator("#matches li").all_inner_texts() == sorted(CLASSES)
    click(page, "#matches li >> text=owl")
    assert save(page) == [["0.jpg", "jay"], ["1.jpg", "owl"]]


@pytest.mark.parametrize("ending", ["jpg", "tif"])
def test_zooming_shows_the_original_s_detail_and_a_box_s_whole_frame(page, ending):
    scene(0, 0).resize((4000, 3000), Image.Resampling.NEAREST).save(f"large.{ending}")
    url = f"{Path.cwd()}/large.{ending}"
    open_items(page, [{"url": url}, {"url": f"{url}#xywh=0.1,0.1,0.1,0.1"}])
    click(page, "#stage")
    page.locator("#original").wait_for()
    assert page.locator("#original").bounding_box()["width"] == 4000
    press(page, "Alt+x", "Escape", "ArrowRight")
    page.hover("#stage")
    page.mouse.wheel(0, -100)
    page.locator("#box").wait_for()
    assert page.locator("#original").bounding_box()["height"] == pytest.approx(657, abs=1)
    assert page.evaluate("original.naturalWidth") == 4000
    assert page.inner_text("#progress") == "Image 2 of 2. 0 decided."


def test_an_image_that_cannot_be_shown_cannot_be_decided(page):
    open_items(page, [{"url": f"{Path.cwd()}/gone.jpg"}])
    press(page, "Enter", "Alt+x")
    assert page.inner_text("#progress") == "Image 1 of 1. 0 decided."


def test_decisions_follow_the_photographs_and_not_the_page(page):
    open_items(page, [{}] * 2)
    press(page, "Enter")
    open_items(page, [{}] * 5)
    assert page.inner_text("#progress") == "Image 2 of 5. 1 decided."
    open_items(page, [{}] * 2, first=50)
    assert page.inner_text("#progress") == "Image 1 of 2. 0 decided."


def test_the_decisions_are_listed_before_they_are_saved(page):
    open_items(page, [{}] * 3)
    press(page, "Enter", "Alt+x", "Control+s")
    # The browser lays a row out only once it has drawn the list.
    expect(page.locator("#decided strong")).to_have_text(
        ["Relabel as hawk", "Drop the image"], use_inner_text=True
    )
    page.click("#decided button >> nth=1")
    assert page.inner_text("#accept-text") == "As decided: Drop the image"


def test_loaded_files_that_disagree_open_the_image_again(page):
    Path("one.csv").write_text("image,label\n0.jpg,owl\n1.jpg,jay\nelsewhere.jpg,jay\n")
    Path("other.csv").write_text('\ufeffImage;Label\r\n0.jpg;owl\r\n"1.jpg";hawk\r\n')
    open_items(page, [{}] * 3)
    page.set_input_files("#file", ["one.csv", "other.csv"])
    page.wait_for_function("reason.textContent === 'Your files disagree: jay or hawk.'")
    click(page, "#classes button >> nth=0")
    assert save(page) == [["elsewhere.jpg", "jay"], ["0.jpg", "owl"], ["1.jpg", "jay"]]


@pytest.mark.usefixtures("without_page")
def test_fit_names_two_people_s_disagreements_and_makes_a_page_that_settles_them(page):
    write_scenes(Path("photos"), [6, 6, 6])
    Path("one.csv").write_text("image,label\nc0/c0-0.jpg,c1\nc0/c0-1.jpg,c0\n")
    Path("other.csv").write_text("image,label\nc0/c0-0.jpg,c2\nc0/c0-1.jpg,c0\n")
    fitted = orchestrator.fit("photos", "model", corrections=["one.csv", "other.csv"], **TINY_FIT)
    assert "disagree on 1 image" in fitted.summary[-1]
    page.goto(Path("runs/fit-photos/disagreements/index.html").resolve().as_uri())
    page.keyboard.type("c0")
    press(page, "Enter")
    save(page, Path("settled.csv").resolve())
    assert "disagree" not in orchestrator.fit("photos", "model", corrections="settled.csv").summary[-1]


@pytest.mark.usefixtures("without_page")
def test_examples_are_not_flagged_images_and_outlive_the_collection(page):
    photos = write_scenes(Path("photos"), [12, 12, 12])
    (photos / "c0/c0-0.jpg").rename(photos / "c1/a-wrong-one.jpg")
    orchestrator.fit(photos, "model", **TINY_FIT)
    shutil.rmtree(photos)
    page.goto(
        f"file://{orchestrator.select('model', write_scenes(Path('pile'), [0, 4], 50), n=1, output='page').page}"
    )
    shown = page.locator("#classes button[value=c1] img").evaluate_all(
        "(all) => all.map((image) => image.src)"
    )
    colours = [Image.open(url.removeprefix("file://")).resize((1, 1)).getpixel((0, 0)) for url in shown]
    assert [green > red for red, green, _ in colours] == [True] * 4


def test_awkward_names_survive_from_predictions_to_labels(page):
    names = [" space.jpg", "back\\slash.jpg", "two\nlines.jpg", "a; b.jpg", "=1+1.jpg"]
    for number, name in enumerate(names):
        scene(0, number).save(name)
    keys = {
        "predicted": "owl",
        "predicted_2": "hawk; red",
        "candidates": "owl; hawk; red",
        "decision": "review",
    }
    pd.DataFrame({"image": names, **keys}).to_csv("p.csv", index=False)
    page.goto(f"file://{orchestrator.review('p.csv', 'page').page}")
    for _ in names:
        click(page, "#classes button >> nth=1")
    save(page, Path("c.csv").resolve())
    orchestrator.tally("p.csv", "out", corrections="c.csv")
    labels = pd.read_csv("out/labels.csv")
    assert labels["image"].str.removeprefix("'").tolist() == names
    assert set(labels["label"]) == {"hawk; red"}


def test_typing_undo_and_text_that_stays_text(page):
    items = [{"image": f"{EVIL}{number}", "suggested": EVIL} for number in range(6)]
    open_items(page, items, classes=["owl", "Grèbe_huppé", "__proto__", EVIL])
    assert page.inner_text("#name") == f"{EVIL}0"
    press(page, "Enter")
    page.keyboard.type("grebe h")
    press(page, "Enter")
    page.keyboard.type("ow")
    press(page, "ArrowDown")
    assert page.inner_text("[aria-selected=true]") == "New class: ow"
    press(page, "Enter", "ArrowRight", "Alt+x", "Enter", "Control+z")
    page.reload()
    labels = {0: EVIL, 1: "Grèbe_huppé", 2: "ow", 4: ""}
    assert save(page) == [[f"{EVIL}{number}", label] for number, label in labels.items()]
    assert not any(line.lstrip('"').startswith("=") for line in Path("saved.csv").read_text().splitlines())


def test_a_large_page_holds_only_what_it_shows(page):
    classes = [f"class {number}" for number in range(2000)]
    open_items(page, [{"suggested": classes[number % 2000]} for number in range(5000)], classes=classes)
    page.keyboard.type("1999")
    assert page.evaluate("document.querySelectorAll('*').length") < 150
    press(page, "Enter")
    assert save(page) == [["0.jpg", "class 1999"]]


def load(page, file, *rows):
    pd.DataFrame(rows, columns=["image", "label", "settles"]).to_csv(file, index=False)
    page.evaluate("last.replaceChildren()")
    page.set_input_files("#file", file)
    page.wait_for_function("last.textContent.startsWith('Loaded')")


def test_a_reload_keeps_disputes_other_rows_and_settlements(page):
    open_items(page, [{}] * 3)
    press(page, "Enter")
    load(page, "theirs.csv", ("0.jpg", "jay", ""), ("1.jpg", "owl", "true"), ("elsewhere.jpg", "jay", ""))
    page.reload()
    assert page.inner_text("#reason") == "Your files disagree: hawk or jay."
    click(page, "#classes button[value=jay]")
    page.reload()
    save(page)
    assert (
        Path("saved.csv").read_text()
        == "image,label,settles\nelsewhere.jpg,jay,\n0.jpg,jay,true\n1.jpg,owl,true\n"
    )


@pytest.mark.parametrize("third", ["stoat", "fox"])
def test_a_third_opinion_opens_a_settled_dispute_again(page, third):
    scene(0, 0).save("0.jpg")
    Path("p.csv").write_text("image,predicted,decision\n0.jpg,fox,review\n")
    files = []

    def tally_with(person, label):
        Path(person).mkdir()
        files.append(f"{person}/corrections.csv")
        Path(files[-1]).write_text(f"image,label\n0.jpg,{label}\n")
        if orchestrator.tally("p.csv", "out", corrections=files).disputed:
            page.goto(Path("out/index.html").resolve().as_uri())

    tally_with("first", "fox")
    tally_with("second", "hare")
    assert page.inner_text("#reason") == "first/corrections.csv: fox. second/corrections.csv: hare."
    click(page, "#classes button[value=hare]")
    files.append(Path("settled.csv").resolve())
    save(page, files[-1])
    tally_with("third", third)
    assert page.inner_text("#progress") == "Image 1 of 1. 0 decided."
    assert f"third/corrections.csv: {third}." in page.inner_text("#reason")


@pytest.mark.parametrize("button", ["#drop", "#skip", "#classes button[value=jay]"])
def test_after_a_click_enter_does_what_the_page_says(page, button):
    open_items(page, [{"candidates": ("jay",)}] * 3, kind="review")
    click(page, button)
    press(page, "Enter", "Enter")
    assert save(page)[-2:] == [["1.jpg", "hawk"], ["2.jpg", "hawk"]]


def test_a_click_on_a_class_labels_the_ticked_images_too(page):
    open_items(page, [{"candidates": ("jay",)}] * 4, kind="review")
    page.click("#members button >> nth=0")
    page.click("#members button >> nth=2")
    assert page.inner_text("#classes button[value=jay]").split() == ["Label", "all", "3", "as", "jay"]
    click(page, "#classes button[value=jay]")
    assert save(page) == [[f"{number}.jpg", "jay"] for number in (0, 1, 3)]


@pytest.mark.parametrize("seed", range(3))
def test_whatever_happens_the_saved_file_holds_what_was_decided(page, seed):
    draw = random.Random(seed)
    names = [f"{number}.jpg" for number in range(5)]
    open_items(page, [{}] * len(names))
    # For each image, its label and the opinions that have clashed; and the rows of other images. One for each step.
    states = [({name: (None, frozenset()) for name in names}, [])]
    for _ in range(40):
        own, others = dict(states[-1][0]), list(states[-1][1])
        action = draw.choice(
            ["decide", "decide", "decide", "merge", "merge", "undo", "back", "reload", "save"]
        )
        shown = page.inner_text("#name") if page.is_visible("#item") else None
        if action == "decide" and shown:
            label = draw.choice([*CLASSES, ""])
            page.keyboard.type(label)
            press(page, "Enter" if label else "Alt+x")
            states.append((own | {shown: (label, own[shown][1])}, others))
        elif action == "merge":
            rows = {name: draw.choice(CLASSES) for name in draw.sample([*names, "far.jpg", "off.jpg"], 2)}
            load(page, "theirs.csv", *((name, label, "") for name, label in rows.items()))
            for name, label in rows.items():
                mine, opinions = own.get(name, (None, None))
                if opinions is None:
                    others += [[name, label]] * ([name, label] not in others)
                elif mine is None and not opinions:
                    own[name] = label, opinions
                elif label != mine and label not in opinions:
                    own[name] = None, opinions | {label, mine} - {None}
            states += [(own, others)] * ((own, others) != states[-1])
        elif action == "undo":
            press(page, "Control+z")
            states = states[:-1] or states
        elif action == "back":
            press(page, "ArrowLeft")
        elif action == "reload":
            before = page.inner_text("header")
            page.reload()
            assert page.inner_text("header") == before
        elif action == "save":
            assert save(page) == others + [
                [name, label] for name, (label, _) in own.items() if label is not None
            ]
            settled = read_corrections(StoragePath(str(Path("saved.csv").resolve()))).query("settles != ''")[
                "image"
            ]
            assert set(settled) == {
                name for name, (label, opinions) in own.items() if label is not None and opinions
            }
