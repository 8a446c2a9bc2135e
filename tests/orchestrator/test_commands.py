"""The commands that need no Ray."""

import json
import subprocess
import sys

import pandas as pd
import pytest

from orchestrator.planning.loading import load_study
from search_spaces.shapes.counts import class_counts
from tests.orchestrator.finished import planned
from tests.servers import BIN
from tests.support import table_of


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_manifest(file, classes, groups, images, group="photographer"):
    table = table_of({f"k{label}": {f"g{n}": images for n in range(groups)} for label in range(classes)})
    table.drop(columns="digest").rename(columns={"group": group}).to_csv(file, index=False)


def test_check(command, images):
    status, out, _ = command("check", images)
    assert status == 0
    assert "a folder per class" in out
    assert "127 usable images, 6 classes" in out
    assert "#" * 40 in out
    assert "Largest split that 6 of 6 classes can fill: test 3, val 1" in out
    assert (
        json.loads(command("check", images, "--json")[1]).items()
        >= {"images": 127, "classes": 6, "groups": 0, "excluded": []}.items()
    )


def test_a_split_file_is_a_manifest_that_gives_the_same_split(command, tmp_path):
    write_manifest("m.csv", 3, 12, 2)
    options = ["--annotations-only", "--test", 4, "--val", 2]
    assert command("split", "m.csv", "-o", "a.csv", *options)[0] == 0
    command("split", "a.csv", "-o", "b.csv", *options, "--scope", "class")
    command("split", "a.csv", "-o", "c.csv", "--annotations-only", "--source", "given")
    command("split", "m.csv", "-o", "d.csv", "--annotations-only", "--extend", "a.csv", "--seed", 5)
    (text,) = {(tmp_path / f"{name}.csv").read_text() for name in "abcd"}
    assert text.startswith("image,label,group,split\n")
    assert text.count(",test\n") == 12
    assert "0 of 12 test images (0%) share" in command("check", "a.csv", "--annotations-only")[1]
    assert command("split", "m.csv", "-o", "m.csv", *options)[0] == 2


@pytest.mark.parametrize(("classes", "groups", "each"), [(2, 8, 1), (5, 30, 9), (60, 50, 2)])
@pytest.mark.parametrize("preset", [[], ["--preset", "cpu"], ["--set", "split.folds=4"]])
@pytest.mark.usefixtures("hub_cache")
def test_init_writes_a_study_that_the_collection_can_fill(command, classes, groups, each, preset):
    write_manifest("m.csv", classes, groups, each)
    assert command("init", "m.csv", "-o", "deep/s.yaml", "--annotations-only", *preset)[0] == 0
    state = planned("deep/s.yaml", annotations_only=True)
    cells = state.cells_and_folds()
    assert not any(cell.short for cell in cells)
    assert state.plan.study.run_first == ("everything",)
    assert (cells[0].experiment, cells[0].settings.method) == ("everything", "probe")
    assert "dinov2" in cells[0].settings.model.name
    assert command("init", "m.csv", "-o", "deep/s.yaml", "--annotations-only")[0] == 2


def test_init_knows_camera_sites(command):
    write_manifest("m.csv", 4, 20, 6, group="Location")
    command("init", "m.csv", "--annotations-only")
    plan = planned("study.yaml", annotations_only=True).plan
    assert (plan.collection.split.scope, plan.study.points[0].settings.model.eval_crop) == (
        "collection",
        "full",
    )


def test_the_templates_have_the_published_sizes(command, images):
    command("init", images, "--template", "tails", "-o", "tails.yaml")
    datasets = [point.settings.dataset for point in load_study("tails.yaml").points]
    long_tails = [
        dataset for dataset in datasets if dataset.shape == "power_law" and dataset.train_on == "all"
    ]
    totals = [sum(class_counts(dataset)) for dataset in long_tails]
    assert totals == [10_853, 116_764, 49_896, 550_692]
    assert len(datasets) == 20 + 24 + 12 + 2 + 1
    command("init", images, "--template", "large-batch", "-o", "goyal.yaml")
    points = load_study("goyal.yaml").points
    rows = [
        (point.settings.training.batch_size, point.settings.training.warmup, len(point.seeds))
        for point in points
    ]
    assert rows == [(256, "none", 5), (8192, "none", 5), (8192, "constant", 5), (8192, "gradual", 5)]


def test_the_plankton_template_gives_each_method_the_same_datasets(command, images):
    command("init", images, "--template", "plankton")
    datasets = {"finetune": set(), "svm": set(), "probe": set()}
    for point in load_study("study.yaml").points:
        datasets[point.settings.method].add(tuple(class_counts(point.settings.dataset)))
    assert datasets["finetune"] == datasets["svm"] == datasets["probe"]
    assert sorted(map(sum, datasets["svm"])) == [60, 240, 600, 780, 2400, 6000, 6180]


def test_plan_shows_shared_and_short_cells_and_leaves_no_trace(command, study, tmp_path):
    sizes = {"shape": "head_tail", "classes": 3, "head_classes": 1, "tail_images": 2}
    file = study(
        {
            "a": {
                "dataset": sizes,
                "grid": {"dataset.head_images": [2, 99], "training.sampling": ["natural", "uniform"]},
            }
        }
    )
    plan = json.loads(command("plan", file, "--json")[1])
    assert plan["trials"] == 1
    assert [cell["status"] for cell in plan["cells"]] == [
        "todo",
        "todo",
        "short",
        "short",
    ]
    assert (plan["cells"][0]["train_images"], plan["cells"][0]["settings"]["training.lr"]) == (6, 0.01)
    out = command("plan", file)[1]
    assert "same as 1" in out
    assert "c0 has 25 and needs 99" in out
    assert not (tmp_path / "runs").exists()
    assert "Nothing has run" in command("status", file)[1]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.lrr=1", "Did you mean training.lr?"),
        ("collection=nowhere", "nowhere does not exist"),
        ("model.name=resnet81", "not a timm model"),
        ("model.weights=pretrained", "cannot be fetched"),
        ("dataset={shape: uniform, classes: 50, images: 1}", "No cell can run"),
        ("workspace=memory://x", "private to one process"),
        ("split.val=0", "split.val is 0, but experiment"),
        ("training.loss={use: absent.py:Loss}", "there is no file"),
        ("tracking_uri=./mlruns", "no MLflow store"),
    ],
)
def test_bad_input_exits_2_before_any_trial(command, study, tmp_path, override, message, monkeypatch):
    monkeypatch.setattr("orchestrator.execution.runner.ray_session", None)
    status, _, err = command("run", study({"a": {}}), "--set", override)
    assert status == 2
    assert message in err
    assert not list(tmp_path.glob("**/trials"))
    assert not list(tmp_path.glob("**/lock.json"))


def test_plan_warns_when_imagenet_has_seen_the_classes(command, study):
    pd.DataFrame({"image": range(40), "label": ["Indigo_Bunting", "Shoe_7"] * 20}).to_csv(
        "m.csv", index=False
    )
    file = study({"a": {}}, collection="m.csv", model={"name": "resnet18"})
    assert (
        "already seen 1 of these classes ('Indigo_Bunting')" in command("plan", file, "--annotations-only")[2]
    )


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_too_many_rows_are_refused_within_two_gibibytes(tmp_path):
    (tmp_path / "m.csv").write_bytes(b"image,label\n" + b"a,b\n" * 20_000_001)
    done = subprocess.run(
        f"ulimit -v 2097152; '{BIN}/longtail' check m.csv", shell=True, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "limit of 20 million rows" in done.stderr


def test_help_imports_nothing_heavy():
    script = (
        "import sys, orchestrator.cli; print([name for name in ('pandas', 'torch', 'ray', 'pydantic') if "
        "name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"


def test_the_commands_that_run_no_network_import_no_torch():
    modules = ", ".join(f"orchestrator.cli.{name}" for name in ("check", "split", "init", "clean"))
    script = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
