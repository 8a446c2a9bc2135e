"""A study keeps its split, so that a change to its collection costs only the work that it touches."""

import json
import shutil

import pandas as pd
import pytest
import yaml

import orchestrator
from tests.orchestrator.test_reuse import assert_as_from_scratch, trial_folders
from tests.support import picture, write_images

pytestmark = pytest.mark.usefixtures("one_thread")
SIZED = {"shape": "uniform", "classes": 3, "images": 4}
EXPERIMENTS = {
    "tuned": {"dataset": SIZED, "seeds": [0, 1], "remedy": "tau_norm"},
    "cosine": {"dataset": SIZED, "training": {"loss": "ldam", "select": "last5"}},
    "second": {"dataset": SIZED, "start_from": "cosine"},
    "svm": {"dataset": SIZED, "method": "svm"},
    "on_second": {"dataset": SIZED, "method": "svm", "start_from": "second"},
    "probe": {"dataset": SIZED, "method": "probe"},
}
NUMBERS = ["experiment", "seed", "accuracy", "nll", "val_accuracy"]


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "photos", [16, 15, 14, 13])


@pytest.fixture
def file(study, photos):
    return study(EXPERIMENTS, collection=str(photos))


def changes(command, file):
    status, out, err = command("plan", file, "--json")
    assert status == 0, err
    found = json.loads(out)["changes"]
    return {name: count for name, count in found.items() if count}


def images_in(folder, part):
    return list(folder.images().query("split == @part")["image"])


def test_only_the_trials_that_trained_on_an_image_train_again(
    file, photos, run_here, command, tmp_path, epochs
):
    before = run_here(file).results
    trained = epochs.total()

    picture(0, 100).save(photos / "c0/new.png")
    write_images(tmp_path / "more", [0, 0, 0, 0, 30])
    shutil.move(tmp_path / "more/c4", photos)  # larger than any other class
    for image in list(photos.glob("c1/*"))[:5]:
        image.rename(image.with_name(f"renamed-{image.name}"))
    assert changes(command, file) == {"added": 31, "renamed": 5}
    assert list(run_here(file).results["trial"]) == list(before["trial"])

    (photos / "c0").rename(photos / "zebra")
    assert changes(command, file) == {"renamed": 17, "renamed_classes": {"c0": "zebra"}}
    after = run_here(file).results
    pd.testing.assert_frame_equal(after[NUMBERS], before[NUMBERS])
    orchestrator.export(file, "tuned", output=tmp_path / "model")
    assert list(orchestrator.predict(tmp_path / "model", photos / "zebra")["predicted"].mode()) == ["zebra"]

    (photos / images_in(trial_folders(file)[0], "test")[0]).unlink()
    assert changes(command, file) == {"removed": 1, "superseded_trials": 7}
    run_here(file)
    assert epochs.total() == trained
    folders = trial_folders(file)
    assert all(folder.result().reused_from and len(folder.scores()["test"]) == 8 for folder in folders)
    for folder in folders[:3]:
        assert_as_from_scratch(folder, tmp_path / "scratch")

    epochs.clear()
    (photos / min(set(images_in(folders[1], "train")) - set(images_in(folders[0], "train")))).unlink()
    assert changes(command, file) == {"removed": 1, "superseded_trials": 1}
    run_here(file)
    assert list(epochs) == [trial_folders(file)[1].id]


@pytest.mark.usefixtures("without_mlflow")
def test_a_superseded_result_stands_until_its_successor_has_finished(study, photos, command, tmp_path):
    file = study({"all": {"method": "svm"}, "sized": EXPERIMENTS["svm"]}, collection=str(photos))
    before = orchestrator.run(file, in_process=True).results.set_index("experiment")
    for number in (100, 101):
        picture(0, number).save(photos / f"c0/{number}.png")
        status, out, err = command("run", file, "--in-process", "--max-hours", 0)
        assert status == 3
        assert "1 image added. That supersedes 1 finished trial" in err
        assert "[superseded]" in out
    command("clean", file, "--earlier-trials")
    rows = orchestrator.results(file).set_index("experiment")
    assert dict(rows["superseded"]) == {"sized": False, "all": True}
    assert rows["accuracy"]["all"] == before["accuracy"]["all"]
    assert "Superseded results" in (tmp_path / "runs/study/report/index.html").read_text()
    assert "superseded" in orchestrator.table(file).to_csv()
    assert "[superseded]" in command("export", file, "all", "-o", tmp_path / "model")[1]

    assert not orchestrator.run(file, in_process=True).results["superseded"].any()
    assert "Deleted 1 trial" in command("clean", file, "--earlier-trials")[1]


def test_a_colleague_gets_the_same_ids_and_numbers(study, photos, run_here, tmp_path):
    space = {"training.lr": {"low": 1e-3, "high": 3e-2, "log": True}}
    first = {"all": {}, "searched": {"dataset": SIZED, "search": {"trials": 2, "space": space}}}
    run_here(study(first, collection=str(photos)), threads=2)
    picture(0, 100).save(photos / "c0/000-first.png")
    (photos / "c1").rename(photos / "a")
    file = study(first | {"more": {"dataset": SIZED, "seeds": [3]}}, collection=str(photos))
    own = run_here(file).results
    as_run = yaml.safe_load((tmp_path / "runs/study/study-as-run.yaml").read_text())["as_run"]
    assert {as_run["threads"], *as_run["other_threads"].values()} == {1, 2}

    shutil.move(tmp_path / "runs/study", tmp_path / "sent")
    theirs = run_here(
        orchestrator.load_study(tmp_path / "sent/study-as-run.yaml", tmp_path / "theirs")
    ).results
    pd.testing.assert_frame_equal(theirs[["trial", *NUMBERS]], own[["trial", *NUMBERS]], check_exact=True)


def test_resplit_and_other_split_keys_draw_afresh(study, photos, run_here, tmp_path):
    def trial(workspace, overrides=None, **options):
        return run_here(orchestrator.load_study(file, tmp_path / workspace, overrides), **options).results[
            "trial"
        ][0]

    file = study({"svm": EXPERIMENTS["svm"]}, collection=str(photos))
    kept = trial("a")
    for number in range(100, 110):
        picture(3, number).save(photos / f"c3/{number}.png")
    assert trial("a", {"split.seed": 1}) == trial("b", {"split.seed": 1})
    assert trial("a") == kept != trial("b")
    assert trial("a", resplit=True) == trial("b") == trial("a")
