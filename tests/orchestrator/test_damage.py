"""Each kind of file is damaged in turn. Every command then gives the right result, or names the file."""

import json
import os
import shutil
from pathlib import Path

import pytest

import orchestrator
from tests.orchestrator.conftest import BASE
from tests.support import write_images

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_mlflow", "without_page")]

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"
SMALL_NETWORK = BASE["model"] | {"args": {"channels": [4, 4, 4, 4], "stem_width": 4}}
SEARCH = {"trials": 2, "space": {"svm.patience": [1, 2]}}
EXPERIMENTS = {"tuned": {"remedy": "logit_adjust"}, "svm": {"method": "svm", "search": SEARCH}}
DAMAGES = {
    "empty": lambda file: file.write_bytes(b""),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "zeroed": lambda file: file.write_bytes(
        file.read_bytes()[: file.stat().st_size * 3 // 5].ljust(file.stat().st_size, b"\0")
    ),
    "missing": Path.unlink,
}
TRIAL_FILES = [
    "result.json",
    "spec.json",
    "images.parquet",
    "history.csv",
    "scores.safetensors",
    "predictions.csv",
    "model/config.json",
    "model/model.safetensors",
    "remedies/logit_adjust/fitted.json",
    "remedies/logit_adjust/head.safetensors",
    "remedies/logit_adjust/scores.safetensors",
]
OTHER_FILES = [
    "TRIAL/checksums.json",
    "workspace.json",
    "studies/*/study.json",
    "studies/*/cells.json",
    "studies/*/inputs.json",
    "collections/*/index.parquet",
    "collections/*/collection.json",
    "searches/*.json",
    "backbones/*/model.safetensors",
    "cache/digests.parquet",
    "report/results.csv",
]
# Training again takes the longest, so the suite tries it after one damage, and `make faults` after each.
REPAIRED = list(DAMAGES) if os.environ.get("LONGTAIL_ALL_FAULTS") else ["zeroed"]
# Without one of these, the work is simply not finished.
MARK_THE_END = ("result.json", "fitted.json", "searches")


class Project:
    """A finished study, and what each command makes of it."""

    def __init__(self, folder, command, experiment):
        self.folder = folder
        self.command = command
        self.experiment = experiment
        self.study = folder / "study.yaml"
        self.workspace = folder / "workspace"

    def ask(self, name):
        """Return what a command gives, and all that it printed."""
        model = self.folder / "exported"
        arguments = {"export": [self.experiment, "-o", model], "run": ["--in-process"]}.get(name, [])
        status, out, err = self.command(name, self.study, *arguments)
        if status or name == "status":
            return out, out + err
        return (
            model / "model.safetensors" if name == "export" else self.workspace / "report/results.csv"
        ).read_bytes(), err


def check_each_damage(project, pattern, trains_the_same=True):
    commands = ("status", "report", "export")
    right = {name: project.ask(name)[0] for name in commands}
    trial = orchestrator.results(project.study).query("experiment == 'tuned'")["trial"].iloc[0]
    sound = shutil.copytree(project.workspace, project.folder / "sound")
    for how, damage in DAMAGES.items():
        shutil.rmtree(project.workspace)
        shutil.copytree(sound, project.workspace)
        file = next(project.workspace.glob(pattern.replace("TRIAL", f"trials/{trial}")))
        damage(file)
        looks_unfinished = how == "missing" and any(name in pattern for name in MARK_THE_END)
        for name in commands:
            given, printed = project.ask(name)
            assert given == right[name] or file.name in printed or looks_unfinished, (how, name, printed)
        if how not in REPAIRED:
            continue
        given, printed = project.ask("run")
        if f"{file} is damaged" in printed and "delete it" in printed:
            file.unlink()
            given, printed = project.ask("run")
        assert set(orchestrator.plan(project.study)["status"]) == {"done"}, (how, printed)
        if trains_the_same:
            assert (given, project.ask("export")[0]) == (right["report"], right["export"]), (how, printed)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    write_images(folder / "photos", [12, 10, 8], size=(32, 32))
    keys = {
        "collection": "photos",
        "workspace": "workspace",
        "model": SMALL_NETWORK,
        "experiments": EXPERIMENTS,
    }
    (folder / "study.yaml").write_text(json.dumps(BASE | keys))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("orchestrator.workflows.run.open_recorder", lambda study, workspace: None)
        patch.setattr("orchestrator.report.page.write_page", lambda results, tables: None)
        orchestrator.run(folder / "study.yaml", in_process=True)
    return folder


@pytest.mark.parametrize("pattern", [f"TRIAL/{name}" for name in TRIAL_FILES] + OTHER_FILES)
def test_a_damaged_file_of_a_workspace(finished, command, tmp_path, pattern):
    folder = shutil.copytree(finished, tmp_path / "project")
    project = Project(folder, command, "svm" if pattern.startswith(("searches", "backbones")) else "tuned")
    check_each_damage(project, pattern)


@pytest.mark.parametrize(
    "name", ["history.csv", "scores.safetensors", "model/model.safetensors", TRIAL_FILES[-1]]
)
def test_a_damaged_file_of_a_trial_without_checksums(command, tmp_path, name):
    project = Project(shutil.copytree(FORMAT_1, tmp_path / "project"), command, "tuned")
    check_each_damage(project, f"TRIAL/{name}", trains_the_same=False)


def test_one_damaged_trial_leaves_the_others_report_and_only_it_is_trained_again(finished, command, tmp_path):
    project = Project(shutil.copytree(finished, tmp_path / "project"), command, "tuned")
    tuned, svm = (
        project.workspace / "trials" / trial for trial in orchestrator.results(project.study)["trial"]
    )
    svm_result = (svm / "result.json").read_bytes()
    DAMAGES["zeroed"](tuned / "scores.safetensors")
    assert list(orchestrator.results(project.study)["experiment"]) == ["svm"]
    assert "will be trained again" in project.ask("run")[1]
    assert (svm / "result.json").read_bytes() == svm_result

    shutil.rmtree(tuned / "model")
    assert "to run" not in project.ask("run")[1]
    assert f"delete {tuned}, and `longtail run` trains it again" in project.ask("export")[1]


@pytest.mark.parametrize("method", ["finetune", "probe"])
def test_a_damaged_file_of_an_export(study, command, run_here, images, tmp_path, method):
    file = study({"a": {"method": method}}, model=SMALL_NETWORK)
    run_here(file)
    model = tmp_path / "model"
    commands = [("predict", model, images / "c5"), ("evaluate", model, images, "--json")]
    command("export", file, "a", "-o", model)
    right = [command(*arguments)[1] for arguments in commands]
    names = [
        "config.json",
        "model.safetensors",
        "seen.parquet",
        "checksums.json",
        "backbone/model.safetensors",
    ]
    for damaged in filter(Path.exists, (model / name for name in names)):
        for how, damage in DAMAGES.items():
            damage(damaged)
            for arguments, expected in zip(commands, right, strict=True):
                _, out, err = command(*arguments)
                assert out == expected or (not out and damaged.name in err), (how, damaged, err)
            assert command("export", file, "a", "-o", model)[0] == 0

    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"label_names": config["label_names"][1:]}))
    status, _, err = command(*commands[0])
    assert status == 2
    assert "a name for each of the model's 6 classes" in err


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "null",
        '{"pid": "x"}',
        '{"token": 1, "user": 1, "host": 1, "machine": 1, "pid": [], "began": "", "renewed": null}',
    ],
)
def test_a_lock_of_the_wrong_shape_holds_nothing(study, run_here, tmp_path, text):
    (tmp_path / "runs/study").mkdir(parents=True)
    (tmp_path / "runs/study/lock.json").write_text(text)
    assert run_here(study({"a": {"method": "svm"}})).exit_status == 0
