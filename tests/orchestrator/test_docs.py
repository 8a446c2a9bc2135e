"""The study files, commands and code that the docs show, run as they stand."""

import json
import math
import re
import shlex

import jsonschema
import pytest
import torch
import yaml

import orchestrator
from docs import generate
from tests.pages import PAGES, ROOT, blocks
from tests.support import write_images

pytestmark = pytest.mark.slow

# No download, and seconds in place of minutes.
TINY = ["model={name: test_resnet, weights: random, image_size: 32}", "training.max_epochs=1", "seeds=[0]"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


REFERENCE_PAGES = [page for page in PAGES if not page.name.startswith("tutorial")]
STUDIES = [text for page in REFERENCE_PAGES for text in blocks(page, "yaml") if "experiments:" in text]


@pytest.fixture
def home(tmp_path, monkeypatch):
    write_images(tmp_path / "photos", [44] * 5)
    write_images(tmp_path / "held-out", [2] * 5, size=(40, 48))
    for code in blocks(ROOT / "docs/recipes.md", "python") + blocks(ROOT / "docs/study-file.md", "python"):
        (tmp_path / code.split()[1]).write_text(code)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_reference_and_the_schema_are_current():
    assert (ROOT / "docs/study-file.md").read_text().endswith(generate.MARK + generate.reference())
    assert (ROOT / "docs/study.schema.json").read_text() == generate.schema()
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(
            {"collection": "x", "experiments": {"a": {"trainig": {}}}}, json.loads(generate.schema())
        )


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())]
    assert links
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_links_to_a_section_find_its_heading():
    links = [
        (page.parent / file if file else page, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text())
    ]
    assert links
    assert [(target.name, anchor) for target, anchor in links if anchor not in anchors(target)] == []


def test_the_map_of_the_folders_matches_them():
    (tree,) = (text for text in blocks(ROOT / "docs/architecture.md", "text") if "search_spaces/" in text)
    mapped = set()
    parents = []
    for indent, name in re.findall(r"^( *)(\w+(?:/|\.py))", tree, re.MULTILINE):
        parents[len(indent) // 2 :] = [name]
        mapped.add(ROOT / "".join(parents))
    packages = [ROOT / name for name in ("search_spaces", "storage", "trainables", "orchestrator")]
    folders = {file.parent for package in packages for file in package.rglob("*.*") if file.suffix != ".pyc"}
    assert {path for path in mapped if path.suffix != ".py"} == folders
    assert [path for path in mapped if not path.exists()] == []


def test_the_source_files_that_the_docs_name_exist():
    named = [name for page in PAGES for name in re.findall(r"`((?:\w+/)+\w+\.py)`", page.read_text())]
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


@pytest.mark.parametrize("text", STUDIES, ids=range(len(STUDIES)))
def test_each_study_file_runs(home, run_here, text):
    jsonschema.validate(yaml.safe_load(text.replace("1e-3", "0.001")), json.loads(generate.schema()))
    (home / "study.yaml").write_text(text.replace("s3://my-longtail/", ""))
    outcome = run_here(orchestrator.load_study("study.yaml", overrides=TINY))
    assert outcome.exit_status == 0
    assert len(outcome.results)
    assert not outcome.short


@pytest.mark.usefixtures("without_mlflow", "without_page")
def test_the_recipe_of_thirty_lines_ends_in_a_table(home, command):
    page = ROOT / "docs/recipes.md"
    assert len(blocks(page, "python")[0].splitlines()) <= 30
    (home / "study.yaml").write_text(blocks(page, "yaml")[0])
    for line in blocks(page, "sh")[0].splitlines():
        status, _, err = command(*shlex.split(line, comments=True)[1:], *(f"--set={text}" for text in TINY))
        assert status == 0, err
    rows = re.findall(r"^\| (\S+) \| \**\d", (home / "table.md").read_text().replace("\\", ""), re.MULTILINE)
    assert rows == ["cross_entropy", "mixup", "balanced_softmax", "rare_mixup"]


def test_the_loss_of_ones_own(home):
    exec((home / "my_loss.py").read_text(), names := {})
    # With equal scores, the adjusted probabilities are the classes' shares.
    loss = names["BalancedSoftmax"](torch.tensor([9, 1]))(torch.zeros(1, 2), torch.tensor([1]))
    assert loss.item() == pytest.approx(-math.log(0.1))
