"""`longtail fit`, on a tiny random backbone."""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

import orchestrator
from orchestrator.curation.copies import NEIGHBOURS
from orchestrator.fitting.steps import STEPS
from search_spaces.errors import BadInput
from search_spaces.templates.backbones import CPU_BACKBONE
from storage.collection.annotations import read_annotations
from storage.fs.paths import StoragePath
from tests.pretended_gpu import pretending
from tests.support import picture, write_images

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("hub_cache", "here")]
QUICK = {"training.max_epochs": 1, "split.folds": 2, "model.views": "one", "model.name": CPU_BACKBONE}


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_manifest(folder, groups_of_class):
    """Write images and their manifest, from a list of each class's groups."""
    write_images(folder, [len(groups) for groups in groups_of_class])
    rows = [
        (f"c{label}/{number:03}.png", f"c{label}", group)
        for label, groups in enumerate(groups_of_class)
        for number, group in enumerate(groups)
    ]
    pd.DataFrame(rows, columns=["path", "label", "photographer"]).to_csv(folder / "m.csv", index=False)
    return folder / "m.csv"


def test_fit_exports_a_model_and_leaves_a_study_that_run_agrees_with(command, images, run_here):
    status, out, err = command("fit", images, "-o", "model", "--json")
    fitted = json.loads(out)
    assert status == 0, err
    assert (fitted["images"], fitted["classes"], fitted["method"]) == (127, 6, "probe")
    assert fitted["class_accuracy_low"] < fitted["class_accuracy"] < fitted["class_accuracy_high"]
    assert orchestrator.plan(fitted["study"])["status"].tolist() == ["done"]
    afresh = orchestrator.load_study(fitted["study"], workspace="elsewhere")
    assert run_here(afresh).results["class_accuracy"][0] == pytest.approx(fitted["class_accuracy"])
    predictions = orchestrator.predict("model", images)
    assert (predictions["image"].str[:2] == predictions["predicted"]).mean() > 0.6


@pytest.mark.usefixtures("without_page")
def test_a_second_fit_reads_only_the_new_images_and_their_likeliest_copies(images, tmp_path, monkeypatch):
    photos = shutil.copytree(images, tmp_path / "photos")
    orchestrator.fit(photos, "model")
    picture(5, 99).save(photos / "c5/new.png")
    read = []
    original_read = StoragePath.read
    monkeypatch.setattr(StoragePath, "read", lambda path: read.append(path.url) or original_read(path))
    assert orchestrator.fit(photos, "model").images == 128
    images_read = {url for url in read if url.startswith(f"{photos}/")}
    assert f"{photos}/c5/new.png" in images_read
    assert len(images_read) <= 1 + NEIGHBOURS


@pytest.mark.usefixtures("without_page")
def test_fit_remembers_its_options_and_corrections_until_told_to_forget(images, tmp_path):
    for number in (0, 1):
        (tmp_path / f"{number}.csv").write_text(f"image,label\nc0/00{number}.png,new{number}\n")
    orchestrator.fit(images, "model", corrections="0.csv", overrides=["split.folds=2"])
    fitted = orchestrator.fit(images, "model", corrections="1.csv")
    assert (fitted.classes, orchestrator.load_study(fitted.study).split.folds) == (8, 2)
    fitted = orchestrator.fit(images, "model", forget=True)
    assert (fitted.classes, orchestrator.load_study(fitted.study).split.folds) == (6, 5)


@pytest.mark.usefixtures("without_page")
def test_fit_reads_its_collection_once_and_advises_as_its_report_does(images, monkeypatch):
    readings = []
    monkeypatch.setattr(
        "storage.collection.loading.read_annotations",
        lambda source, **options: readings.append(source) or read_annotations(source, **options),
    )
    fitted = orchestrator.fit(images, "model", minutes=10, overrides=QUICK)
    neediest = pd.read_csv(Path(fitted.report).with_name("collect.csv"))["label"][:3]
    assert len(readings) == 1
    assert re.findall(r"c\d", fitted.advice) == list(neediest)


def test_fit_inside_the_collection_does_not_take_its_own_figures_for_a_class(images, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(images, tmp_path / "photos"))
    for _ in range(2):
        assert orchestrator.fit(".", "model", overrides={"split.folds": 2}).classes == 6


def test_classes_of_one_image_or_one_group_are_trained_and_named(command, tmp_path):
    manifest = write_manifest(tmp_path / "photos", ["abcdefabcdef", "abcdef", "a", "bbb", "z"])
    status, out, err = command("fit", manifest, "-o", "model")
    assert status == 0, err
    assert "trained on 23 images of 5 classes" in out
    assert "not measured: 3 classes with one image or one group ('c2', 'c3', 'c4')" in out
    assert "Rare classes" in out
    assert "not measured" in (tmp_path / "runs/fit-m/report/index.html").read_text()
    for file in tmp_path.glob("runs/fit-m/trials/*/images.parquet"):
        images = pd.read_parquet(file)
        assert images.query("split == 'train'")["label"].nunique() == 5
        assert (images.query("label < 'c2'").groupby("group")["split"].nunique() == 1).all()


@pytest.mark.parametrize("groups", [["aaa", "aaaa"], ["a", "b"]])
def test_a_collection_in_which_nothing_can_be_held_out_still_gives_a_model(tmp_path, groups):
    fitted = orchestrator.fit(write_manifest(tmp_path / "photos", groups), "model", minutes=5)
    assert fitted.class_accuracy is None
    assert fitted.unmeasured_classes == ("c0", "c1")
    assert len(orchestrator.predict("model", tmp_path / "photos/c0")) == len(groups[0])


@pytest.mark.usefixtures("without_page")
@pytest.mark.parametrize(
    ("overrides", "winners"),
    [
        ({"probe.penalty": 1e-9, "probe.classifier": "logistic"}, {"adapter", "finetune"}),
        ({"training.lr": 1000}, {"probe"}),
    ],
)
def test_a_trained_model_is_kept_only_if_it_wins(images, tmp_path, overrides, winners):
    fitted = orchestrator.fit(images, "model", minutes=10, overrides=QUICK | overrides)
    assert fitted.method in winners
    assert json.loads((tmp_path / "model/config.json").read_text())["longtail"]["method"] == fitted.method
    assert sorted(orchestrator.plan(fitted.study)["method"]) == ["adapter", "finetune", "probe"]
    again = orchestrator.fit(images, "model", overrides=QUICK | overrides)
    assert (again.method, again.class_accuracy) == (fitted.method, fitted.class_accuracy)


@pytest.mark.usefixtures("without_page")
def test_fit_says_what_each_step_gained_and_overrides_no_option(images):
    overrides = {"training.max_epochs": 1, "split.folds": 2, "model.image_size": 28}
    fitted = orchestrator.fit(images, "model", minutes=10, overrides=overrides)
    tried = [re.match(r"Tried (.*?): [+−]\d", sentence) for sentence in fitted.summary]
    assert {match[1] for match in tried if match} == set(STEPS.values()) - {
        "the first probe",
        "a larger size",
    }
    assert set(orchestrator.plan(fitted.study)["model.image_size"]) == {28}


@pytest.mark.usefixtures("without_page")
@pytest.mark.parametrize(("classifier", "features"), [("best", "layers"), ("means", "last")])
def test_only_a_probe_that_weighs_the_layers_is_given_them_all(images, classifier, features):
    fitted = orchestrator.fit(images, "model", overrides={"probe.classifier": classifier, "split.folds": 2})
    assert orchestrator.load_study(fitted.study).points[0].settings.model.features == features


@pytest.mark.usefixtures("without_page")
def test_a_large_collection_tests_a_trained_model_on_one_fold(images, monkeypatch):
    monkeypatch.setattr("orchestrator.fitting.improving.MANY_IMAGES", 100)
    overrides = QUICK | {"probe.penalty": 1e-9, "probe.classifier": "logistic", "split.folds": 3}
    fitted = orchestrator.fit(images, "model", minutes=10, overrides=overrides)
    assert fitted.method != "probe"
    assert len(list(Path(fitted.study).parent.glob("trials/*"))) == 4 + 2 + 2
    assert "each held out once in 1 fold" in fitted.summary[1]
    assert "added to its best rival's accuracy on all folds" in fitted.summary[2]
    assert len(orchestrator.predict("model", images / "c0", triage=True)) == 30


@pytest.mark.usefixtures("without_page")
def test_a_fine_tune_is_shortened_to_the_time_and_kept_by_the_next_fit(images, monkeypatch):
    def an_hour_an_epoch(times, trials):
        return sum(
            3600 * trial.spec.training.max_epochs for trial in trials if trial.spec.method == "finetune"
        )

    monkeypatch.setattr("orchestrator.fitting.improving.order_of_steps", lambda _: ["finetune"])
    monkeypatch.setattr("orchestrator.planning.timing.TrialTimes.seconds", an_hour_an_epoch)
    overrides = {"model.image_size": 28, "split.folds": 2}
    for minutes in (10 * 60, None):  # one fold and the final model, at four epochs each, take eight hours
        fitted = orchestrator.fit(images, "model", minutes=minutes, overrides=overrides)
        cells = orchestrator.plan(fitted.study).query("method == 'finetune'")
        assert (list(cells["training.max_epochs"]), list(cells["status"])) == ([4], ["done"])


@pytest.mark.usefixtures("without_page")
@pytest.mark.parametrize(
    ("kind", "minutes", "reason"),
    [("dinov2", 1e-6, "it needs about"), ("resnet", 10, "method adapter needs a vision transformer")],
)
def test_without_an_adapter_there_is_still_a_model(images, backbones, kind, minutes, reason):
    fitted = orchestrator.fit(images, "model", model=backbones / kind, minutes=minutes, overrides=QUICK)
    assert any(sentence.startswith(f"An adapter was not tried: {reason}") for sentence in fitted.summary)
    assert len(orchestrator.predict("model", images / "c0")) == 30


@pytest.mark.usefixtures("without_page")
def test_fit_replaces_only_what_it_wrote(command, images, tmp_path):
    arguments = ["fit", images, "--workspace", "w", "--set", "split.folds=2", "-o"]
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/README.md").write_text("my notes")
    assert command(*arguments, "mine")[0] == 2
    assert command(*arguments, "model")[0] == 0
    grown = (tmp_path / "w/study.yaml").read_text() + "  svm: {method: svm}\n"
    (tmp_path / "w/study.yaml").write_text(grown)
    assert "--force" in command(*arguments, "model")[2]
    assert (tmp_path / "w/study.yaml").read_text() == grown
    assert (tmp_path / "mine/README.md").read_text() == "my notes"
    assert command(*arguments, "model", "--force")[0] == 0


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("method=svm", "experiments are probe, mirror"),
        ("probe.penalti=3", "Did you mean probe.penalty"),
        ("split.folds=1", "2"),
    ],
)
def test_a_mistake_is_refused_before_any_work(command, images, tmp_path, option, message):
    status, _, err = command("fit", images, "-o", "model", "--set", option)
    assert status == 2
    assert message in err
    assert not (tmp_path / "runs").exists()


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*pin_memory")
def test_fit_and_predict_leave_a_gpu_alone_when_told_to(images, tmp_path, monkeypatch):
    overrides = {"split.folds": 2}
    with pytest.raises(BadInput, match="--device gpu: this machine has no GPU"):
        orchestrator.fit(images, tmp_path / "model", device="gpu")
    with pretending(monkeypatch) as gpu:
        fitted = orchestrator.fit(images, tmp_path / "model", overrides=overrides, device="cpu")
        on_cpu = orchestrator.predict(tmp_path / "model", images / "c0", device="cpu")
        assert gpu.syncs == []
        on_gpu = orchestrator.predict(tmp_path / "model", images / "c0")
        assert gpu.syncs
    assert "dinov2-small" in fitted.summary[0]
    assert list(on_gpu["predicted"]) == list(on_cpu["predicted"])
