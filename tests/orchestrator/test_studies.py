"""Several studies, and several runs of one, in one workspace."""

import json
import random
import shutil

import pandas as pd
import pytest

import orchestrator
from orchestrator.execution.capacity import Capacity
from orchestrator.execution.listeners.status_file import StatusFileWriter
from orchestrator.execution.scheduler import Scheduler
from orchestrator.planning.state import StudyState
from storage.workspace.records import HistoryRow
from tests.orchestrator.finished import finish_trial, planned
from tests.support import picture, write_images
from trainables.linear import svm

SVM = {"method": "svm", "svm": {"penalties": [1.0]}}
SIZES = {"dataset": {"shape": "uniform", "classes": 2, "images": 3}}
COLUMNS = ["experiment", "seed", "trial", "accuracy", "val_accuracy"]


@pytest.fixture
def svms(study, tmp_path):
    """Write a study of SVMs, on a collection of its own unless it is given another's."""

    def write(name, photos=None, seeds=(0,), sizes=(3,), workspace="shared", **keys):
        folder = tmp_path / f"photos-{photos or name}"
        if not folder.exists():
            write_images(folder, [12, 11, 10][: 2 + (name != "first")], size=(32, 32))
        experiment = SVM | SIZES | {"grid": {"dataset.images": list(sizes)}}
        file = study({"svm": experiment}, f"{name}.yaml", collection=folder.name, workspace=workspace)
        document = json.loads(file.read_text()) | {"seeds": list(seeds)} | keys
        del document["training"]
        file.write_text(json.dumps(document))
        return file

    return write


def trials_in(folder):
    return {path.parent.name for path in folder.glob("trials/*/result.json")}


def test_a_study_keeps_its_own_results_and_status_beside_another(svms, run_here, command, tmp_path):
    first, second = svms("first"), svms("second", seeds=[0, 1])
    own = run_here(first).results
    run_here(second)
    picture(0, 99).save(tmp_path / "photos-first/c0/new.png")
    pd.testing.assert_frame_equal(orchestrator.results(first), own)
    assert [cell["trial"] for cell in json.loads(command("status", first, "--json")[1])["cells"]] == [
        *own["trial"]
    ]
    assert json.loads(command("status", second, "--json")[1])["done"] == 2


def test_a_study_ignores_that_another_has_run_on_their_changed_collection(svms, run_here, tmp_path):
    first, second = svms("first"), svms("second", photos="first", sizes=[4])
    own = run_here(first).results
    shutil.rmtree(tmp_path / "photos-first/c0")
    write_images(tmp_path / "photos-first", [15, 11], size=(36, 36))
    run_here(second)
    pd.testing.assert_frame_equal(orchestrator.results(first), own)


def test_two_files_with_one_name_are_two_studies(svms, run_here, command, tmp_path):
    first, second = svms("first", seeds=[0, 1]), svms("second")
    named = [orchestrator.load_study(file, overrides={"name": "same"}) for file in (first, second)]
    ran = [set(run_here(each).results["trial"]) for each in named]
    command("clean", second, "--set", "name=same", "--earlier-trials")
    assert trials_in(tmp_path / "shared") == ran[0] | ran[1]
    assert json.loads(command("status", first, "--set", "name=same", "--json")[1])["done"] == 2


def test_a_study_whose_file_has_moved_is_the_same_study(svms, run_here, command, tmp_path):
    file = svms("first")
    run_here(file)
    (tmp_path / "job").mkdir()
    moved = file.rename(tmp_path / "job/first.yaml")
    assert json.loads(command("status", moved, "--workspace", tmp_path / "shared", "--json")[1])["done"] == 1


@pytest.mark.parametrize("names_the_study", [True, False])
def test_clean_keeps_what_any_study_file_asks_for(svms, run_here, command, tmp_path, names_the_study):
    file = svms("first", seeds=[0, 1, 2], sizes=[3, 4])
    ran = run_here(file).results
    others = set(run_here(svms("second")).results["trial"])
    run_here(orchestrator.load_study(file, overrides={"seeds": [0]}))
    clean = [
        "clean",
        *([file] if names_the_study else ["--workspace", tmp_path / "shared"]),
        "--earlier-trials",
    ]
    assert "Deleted" not in command(*clean)[1]
    assert trials_in(tmp_path / "shared") == {*ran["trial"], *others}
    svms("first", seeds=[0, 1], sizes=[3, 4])
    assert "Deleted 2 trials" in command(*clean)[1]
    assert trials_in(tmp_path / "shared") == {*ran["trial"][ran["seed"] < 2], *others}


def test_two_dataframes_in_one_workspace_stay_apart(images, run_here, tmp_path):
    table = pd.DataFrame(
        [(str(path), path.parent.name) for path in images.glob("*/*")], columns=["image", "label"]
    )
    keys = {
        "split": {"test": 3, "val": 2},
        "model": {"name": "test_resnet", "weights": "random", "image_size": 32},
    }
    few, _ = (
        orchestrator.load_study(keys | {"collection": rows, "experiments": {"a": SVM}}, tmp_path)
        for rows in (table[table["label"] < "c2"], table)
    )
    assert run_here(few).results["classes"].tolist() == [2]


@pytest.mark.parametrize("seed", range(3))
def test_whatever_happens_each_study_has_the_results_of_a_fresh_workspace(
    svms, run_here, command, tmp_path, monkeypatch, seed
):
    draw = random.Random(seed)
    photos = {"first": "first", "second": draw.choice(["first", "second"])}
    files = {name: svms(name, photos[name]) for name in photos}
    expected = {}  # for each study that has run to its end since it was edited
    run_svm = svm.run

    def interrupting_after(trials):
        begun = iter(range(trials))

        def run(*arguments):
            if next(begun, None) is None:
                raise KeyboardInterrupt
            return run_svm(*arguments)

        return run

    def from_scratch(name, step):
        """Added images leave the others in their parts, so the fresh workspace is given the earlier splits."""
        fresh = tmp_path / f"fresh-{step}"
        shutil.copytree(tmp_path / "shared", fresh, ignore=shutil.ignore_patterns("trials", "mlflow*"))
        return run_here(orchestrator.load_study(files[name], fresh)).results

    for step in range(22):
        name = draw.choice(list(files))
        action = draw.choice(["edit", "add", "run", "run", "run", "narrow", "interrupt", "clean"])
        if action == "edit":
            svms(
                name,
                photos[name],
                seeds=draw.sample(range(3), 2),
                sizes=draw.sample([3, 4, 5], 2)[: 1 + step % 2],
            )
            expected.pop(name, None)
        elif action == "add":
            picture(0, 100 + step, (32, 32)).save(tmp_path / f"photos-{photos[name]}/c0/new-{step}.png")
        elif action == "clean":
            assert command("clean", files[name], "--earlier-trials")[0] == 0
        elif action == "narrow" and name in expected:
            if orchestrator.plan(files[name])["status"].eq("done").all():
                run_here(orchestrator.load_study(files[name], overrides={"seeds": [7]}))
                expected[name] = from_scratch(name, step)
        elif action == "interrupt":
            with monkeypatch.context() as patch:
                patch.setattr(svm, "run", interrupting_after(draw.randrange(2)))
                command("run", files[name], "--in-process")
            expected.pop(name, None)
        elif action == "run":
            run_here(files[name])
            expected[name] = from_scratch(name, step)
        for each, results in expected.items():
            pd.testing.assert_frame_equal(
                orchestrator.results(files[each])[COLUMNS], results[COLUMNS], obj=action
            )
    assert expected


def test_a_candidate_updates_only_the_records_of_its_own_search(study, monkeypatch):
    search = {"trials": 2, "space": {"training.lr": {"low": 0.001, "high": 0.1}}}
    grid = {"training.weight_decay": [number / 100 for number in range(12)]}
    state = planned(study({"a": {"search": search, "grid": grid, "seeds": [0, 1]}}))
    status_file = StatusFileWriter(state)
    described = []
    describe = StudyState.cell_record
    monkeypatch.setattr(StudyState, "cell_record", lambda *pair: described.append(pair) or describe(*pair))
    scheduler = Scheduler(state, Capacity(slots=1, cpus=1, most_workers=1), status_file)
    while job := scheduler.next_job():
        job.folder.write_history([HistoryRow(epoch=1, val_accuracy=50.0)])
        finish_trial(job.folder)
        scheduler.job_ended(job.folder.id)
    assert len(described) == 12 * 2 * 2 * 2  # searches, candidates, their proposal and their end, seeds
    status_file.write_changes()
    written, fresh = state.plan.folder.last_run(), StudyState(state.plan).to_record()
    assert [cell.trial for cell in written.cells] == [cell.trial for cell in fresh.cells]
    assert written.searches == fresh.searches


def test_each_copy_that_ray_job_submit_makes_of_a_file_is_the_same_study(study, run_here, tmp_path):
    for package, seeds in (("a", [0]), ("b", [0, 1])):
        folder = f"runtime_resources/working_dir_files/{package}"
        (tmp_path / folder).mkdir(parents=True)
        run_here(
            study(
                {"a": {"method": "svm"}}, f"{folder}/study.yaml", workspace=str(tmp_path / "w"), seeds=seeds
            )
        )
    assert [folder.name for folder in (tmp_path / "w/studies").iterdir()] == ["study"]
