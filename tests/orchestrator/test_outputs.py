"""A command replaces its own earlier output. Anything else needs --force, and an input is never replaced."""

import errno
import io
import itertools
import logging
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr
from pathlib import Path

import openpyxl
import pytest

import orchestrator
from orchestrator.curation.review_folder import ReviewFolder
from orchestrator.logs import logging_to_workspace
from orchestrator.prediction import predictor
from orchestrator.workflows.export import check_export_folder
from storage.fs.outputs import replacing_files_in
from storage.fs.paths import StoragePath
from storage.workspace.layout import Workspace
from tests.servers import runs_in
from trainables.inference.features import Encoder

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A study, its photographs, its workspace and a model, as the first release left them."""
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "home"))
    return tmp_path / "home"


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_inputs_are_never_replaced_and_other_files_only_by_force(home, command):
    photo = next(home.glob("photos/*/*.*"))
    rows = [
        f"{file.relative_to(home)},{file.parent.name},me,train\n"
        for file in sorted(home.glob("photos/*/*.*"))
    ]
    Path("mine.csv").write_text("".join(["image,label,group,split\n", *rows]))
    os.symlink("mine.csv", "link.csv")
    before = contents(home)
    for arguments, inputs in (
        (["predict", "model", "photos"], [photo, "model/model.safetensors"]),
        (["predict", "model", "mine.csv"], [photo, "link.csv"]),
        (["split", "mine.csv"], [photo, "link.csv"]),
        (["split", "photos"], [photo]),
    ):
        for target in inputs:
            status, _, err = command(*arguments, "-o", target, "--force")
            assert (status, "one of the inputs" in err) == (2, True), (arguments, target)
    for arguments in (["predict", "model", "photos"], ["split", "photos"]):
        for target in ("study.yaml", "mine.csv"):
            status, _, err = command(*arguments, "-o", target)
            assert (status, "replace it with --force" in err) == (2, True)
    assert contents(home) == before
    assert command("split", "photos", "-o", "link.csv", "--force")[0] == 0
    assert Path("link.csv").is_symlink()
    assert ",me," not in Path("mine.csv").read_text()


def test_own_output_is_replaced_until_it_is_edited(home, command, monkeypatch):
    assert command("predict", "model", "photos", "-o", "predicted.csv", "--force")[0] == 0
    assert command("predict", "model", "photos", "-o", "predicted.csv", "--top", 1)[0] == 0
    Path("predicted.csv").write_text(Path("predicted.csv").read_text() + "added.png,corrected,1\n")
    assert command("predict", "model", "photos", "-o", "predicted.csv")[0] == 2
    for seed in (0, 1):
        assert command("split", "photos", "-o", "split.csv", "--seed", seed)[0] == 0
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "study.yaml"))  # a cache that cannot be written
    assert command("split", "photos", "-o", "split.csv", "--seed", 2)[0] == 0
    assert command("check", "photos")[0] == 0


def test_an_interrupted_prediction_leaves_the_old_file_and_goes_on(home, command, monkeypatch):
    monkeypatch.setattr(predictor, "CHUNK_SAMPLES", 5)
    expected = command("predict", "model", "photos", "--top", 2)[1]
    command("predict", "model", "photos", "-o", "predicted.csv", "--force")
    before = Path("predicted.csv").read_bytes()
    calls = itertools.count(1)
    encode = Encoder.encode

    def interrupted_at_the_third_chunk(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return encode(*arguments)

    monkeypatch.setattr(Encoder, "encode", interrupted_at_the_third_chunk)
    arguments = ["predict", "model", "photos", "--top", 2, "-o", "predicted.csv"]
    status, _, err = command(*arguments)
    assert (status, "resumes from there" in err) == (130, True)
    assert Path("predicted.csv").read_bytes() == before
    assert "10 of them before an interruption" in command(*arguments)[2]
    assert Path("predicted.csv").read_text() == expected
    assert not list(home.glob(".*"))


def full_disk_after(writes, monkeypatch):
    calls = itertools.count()

    def fsync(descriptor):
        if next(calls) >= writes:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_full_disk_leaves_the_earlier_outputs_whole(home, command, monkeypatch):
    command("export", "study.yaml", "tuned", "-o", "again")
    command("predict", "model", "photos", "-o", "predicted.csv", "--force")
    before = contents(home / "again"), Path("predicted.csv").read_bytes()
    for arguments in (
        ["export", "study.yaml", "svm", "-o", "again"],
        ["export", "study.yaml", "svm", "-o", "new"],
        ["predict", "model", "photos", "-o", "predicted.csv", "--top", 1],
    ):
        with monkeypatch.context() as patch:
            full_disk_after(2, patch)
            assert "the disk is full" in command(*arguments)[2]
    assert (contents(home / "again"), Path("predicted.csv").read_bytes()) == before
    assert command("export", "study.yaml", "svm", "-o", "new")[0] == 0


@pytest.mark.usefixtures("without_mlflow")
def test_export_and_report_keep_the_users_files_and_drop_their_own_stale_ones(home, command):
    command("report", "study.yaml")
    mine = [
        "model/code/mine.py",
        "model/notes.txt",
        "workspace/report/figures/mine.png",
        "workspace/report/tables/a.csv",
    ]
    for name in mine:
        Path(name).write_text("mine")
    assert command("export", "study.yaml", "tuned", "-o", "model")[0] == 0
    Path("model/README.md").write_text("My own card")
    assert command("export", "study.yaml", "svm", "-o", "model")[0] == 0
    assert Path("workspace/report/tables/experiment-2.csv").exists()
    Path("study.yaml").write_text(Path("study.yaml").read_text().partition("  svm:")[0])
    assert command("report", "study.yaml")[0] == 0
    assert [Path(name).read_text() for name in mine] == ["mine"] * 4
    assert [file.read_text() for file in home.glob("model/README.*.md")] == ["My own card"]
    assert len(list(home.glob("model/code/longtail_model_*"))) == 1
    assert not Path("workspace/report/tables/experiment-2.csv").exists()


def test_an_export_may_lie_beside_the_trials_but_not_among_them(home, command):
    assert command("export", "study.yaml", "svm", "-o", "workspace/trials-best")[0] == 0
    assert (
        "inside the workspace's trials"
        in command("export", "study.yaml", "svm", "-o", "workspace/trials/best")[2]
    )


def test_a_workspace_and_a_model_in_the_collections_folder_are_no_classes(study, images, command, tmp_path):
    photos = shutil.copytree(images, tmp_path / "photos")
    file = study({"a": {"method": "svm"}}, collection="photos", workspace="photos")
    orchestrator.run(file, in_process=True)
    command("export", file, "a", "-o", photos / "model")
    assert list((photos / "mlflow-artifacts").rglob("*.png"))
    assert orchestrator.plan(file)[["classes", "status"]].values.tolist() == [[6, "done"]]


@pytest.mark.usefixtures("without_page")
def test_two_studies_of_one_name_keep_their_own_runs(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MLflow keeps this store's artifacts in the current folder
    uri = f"sqlite:///{tmp_path}/shared.db"
    file = study({"a": {"method": "svm"}}, tracking_uri=uri)

    def run_ids_after_running(workspace, *overrides):
        orchestrator.run(orchestrator.load_study(file, tmp_path / workspace, overrides), in_process=True)
        return {run.info.run_id for run in runs_in(uri, "study")[1]}

    first = run_ids_after_running("first")
    both = run_ids_after_running("second", "split.seed=1")
    assert first < both
    assert len(both) == 2 * len(first)
    assert run_ids_after_running("first") == both
    shutil.move(tmp_path / "first", tmp_path / "moved")
    assert run_ids_after_running("moved") == both


def test_clean_shows_and_empties_the_caches_and_loses_no_result(
    study, command, run_here, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    file = study({"a": {"grid": {"method": ["finetune", "svm"]}}})
    command("plan", file)
    run_here(file)
    cache = tmp_path / "runs/study/cache"
    before = contents(cache)
    out = command("clean", file, "--dry-run")[1]
    assert ("features" in out, "resized images" in out) == (True, True)
    assert contents(cache) == before
    assert "Freed" in command("clean", file)[1]
    assert [path.name for path in contents(cache)] == ["report.stamp"]
    assert set(orchestrator.plan(file)["status"]) == {"done"}
    assert "digests of collections" in command("clean")[1]
    assert "empty" in command("clean")[1]


@pytest.mark.ray
def test_deleting_in_a_bucket_takes_a_path_literally(s3):
    bucket = StoragePath("s3://brackets")
    bucket.fs.mkdir("brackets")
    for name in ("run[1]/a/file", "run1/a/file", "run[1]x"):
        (bucket / name).write("text")
    (bucket / "run[1]").remove()
    assert bucket.files() == ["run1/a/file", "run[1]x"]


def test_predictions_that_were_edited_and_then_moved_are_kept(home, command):
    command("predict", "model", "photos", "-o", "edited.csv")
    Path("edited.csv").write_text(Path("edited.csv").read_text() + "mine.jpg,owl,1\n")
    os.rename("edited.csv", "moved.csv")
    status, _, err = command("predict", "model", "photos", "-o", "moved.csv")
    assert (status, "--force" in err) == (2, True)


def test_two_writers_of_one_folder_leave_the_files_of_one(tmp_path):
    folder = StoragePath(str(tmp_path / "model"))

    def write(text):
        with replacing_files_in(folder) as staging:
            for name in ("weights", "card"):
                (staging / name).write(text)
                time.sleep(0.05 * len(text))

    with ThreadPoolExecutor() as pool:
        list(pool.map(write, ["a", "bb"]))
    assert (folder / "weights").read() == (folder / "card").read()


def test_a_folder_whose_files_were_half_moved_in_is_still_ours(tmp_path, monkeypatch):
    def write(text):
        ReviewFolder(str(tmp_path / "audit"), ["a.csv", "b.csv"], [], force=False).write(
            {"a.csv": text, "b.csv": text}, None
        )

    def killed_before_the_last(source, target, move=StoragePath.move_to):
        if target.name == "b.csv":
            raise KeyboardInterrupt
        move(source, target)

    write("first")
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(StoragePath, "move_to", killed_before_the_last)
        write("second")
    write("third")
    assert (tmp_path / "audit/b.csv").read_text() == "third"


def test_a_writer_that_is_killed_within_any_file_leaves_nothing_that_the_next_keeps(tmp_path, monkeypatch):
    def write(folder):
        with replacing_files_in(StoragePath(str(folder))) as staging:
            (staging / "weights").write("weights")
        return sorted(os.listdir(folder))

    def keep_what_a_kill_would_leave(descriptor):
        left.append(shutil.copytree(tmp_path / "model", tmp_path / f"killed-{len(left)}"))

    left = []
    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", keep_what_a_kill_would_leave)
        undisturbed = write(tmp_path / "model")
    assert left
    for folder in left:
        check_export_folder(str(folder), workspace=None)
        assert write(folder) == undisturbed


def test_a_log_on_a_full_disk_prints_nothing(home, command):
    (home / "runs/logs").mkdir(parents=True, exist_ok=True)
    workspace = Workspace.open(str(home / "runs"), create=True)
    os.symlink("/dev/full", home / "runs/logs/longtail.log")
    with redirect_stderr(io.StringIO()) as printed, logging_to_workspace(workspace):
        logging.getLogger("longtail.run").debug("A line")
    assert printed.getvalue() == ""


def test_a_workbook_keeps_accents_and_formulas_as_text(home, command):
    photo = next(home.glob("photos/*/*.*"))
    Path("pile").mkdir()
    names = [f"=1+1{photo.suffix}", f"héron{photo.suffix}"]
    for name in names:
        shutil.copy(photo, f"pile/{name}")
    command("predict", "model", "pile", "-o", "p.xlsx")
    cells = openpyxl.load_workbook("p.xlsx").active["A"][1:]
    assert [(cell.value, cell.data_type) for cell in cells] == [(name, "s") for name in names]
