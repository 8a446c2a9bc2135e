import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import orchestrator
from orchestrator.curation.pixel_match import match_pixels, small_grey
from tests.orchestrator.owner import TINY_FIT, TINY_FLAGS, scene, write_scenes
from tests.published_weights import is_downloaded
from tests.related_images import CLASSES, GROUPS, view_of_texture, write_noise

pytestmark = pytest.mark.usefixtures("without_mlflow", "without_page")

FLAT = "{random}.jpg"
WAYS_TO_HIDE = {
    "an unknown column": ({"path": FLAT, "columns": {"wafer": "code"}}, "wafer"),
    "a known column beside it": (
        {"path": FLAT, "columns": {"author": "author", "patient_id": "code"}},
        "patient_id",
    ),
    "a folder level": ({"path": "{label}/{code}/{random}.jpg"}, "folders"),
    "a stem": ({"path": "{label}/{code}_{random}.jpg"}, "share a part"),
    "augmented copies": ({"path": "{label}/{code}_jpg.rf.{random}.jpg"}, "augmented"),
    "the order of all files": ({"path": "{label}/IMG{number:05}.jpg"}, "stretches"),
    "EXIF times": ({"exif": True}, "times"),
    "pixels alone": ({}, "pixels"),
}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def checked(command, collection, *flags):
    status, out, err = command("check", collection, "--json", *flags)
    assert status == 0, err
    return json.loads(out)


def latest_split(workspace):
    collection = json.loads(next(Path(workspace).glob("studies/*/cells.json")).read_text())["collection"]
    return pd.read_csv(Path(workspace) / "collections" / collection / "split.csv", dtype=str).fillna("")


@pytest.mark.parametrize("way", WAYS_TO_HIDE)
def test_check_names_what_keeps_related_images_together(way, tmp_path, command):
    layout, word = WAYS_TO_HIDE[way]
    (grouped_by,) = checked(command, write_noise(tmp_path / "photos", **layout))["grouped_by"]
    assert word in grouped_by


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS_TO_HIDE)
def test_labels_that_are_noise_within_groups_score_about_chance(way, tmp_path):
    fitted = orchestrator.fit(write_noise(tmp_path / "photos", **WAYS_TO_HIDE[way][0]), "model", **TINY_FIT)
    assert fitted.class_accuracy == pytest.approx(100 / CLASSES, abs=15)
    assert fitted.ungrouped_class_accuracy > 100 / CLASSES + 20
    assert f"Random folds would have said {fitted.ungrouped_class_accuracy:.1f}%" in " ".join(fitted.summary)
    assert f"That is for {fitted.accuracy_is_for}".replace("_", "\\_") in Path("model/README.md").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not is_downloaded("timm/resnet18.a1_in1k"), reason="its download was refused")
def test_views_that_share_no_pixels_are_found_by_fit_and_by_run(tmp_path, command, study, run_here):
    photos = write_noise(tmp_path / "photos", draw=view_of_texture)
    model = {"name": "resnet18.a1_in1k", "image_size": 64}
    fitted = orchestrator.fit(photos, "model", overrides={"model": model})
    file = study({"svm": {"method": "svm"}}, collection=str(photos), model=model)
    planned = orchestrator.plan(file)["trial"].item()
    accuracy = run_here(file).results["class_accuracy"].item()

    assert checked(command, photos)["grouped_by"] == []
    assert fitted.class_accuracy == pytest.approx(100 / CLASSES, abs=15)
    assert fitted.ungrouped_class_accuracy > 80
    assert latest_split("runs/study")["group"].nunique() <= 2 * GROUPS
    assert accuracy < 100 / CLASSES + 25
    assert orchestrator.plan(file)["trial"].item() == planned
    assert orchestrator.plan(file)["status"].item() == "done"


@pytest.mark.skipif(not is_downloaded("timm/resnet18.a1_in1k"), reason="its download was refused")
def test_init_sizes_a_study_to_the_groups_that_only_features_show(tmp_path, command):
    photos = write_noise(tmp_path / "photos", draw=view_of_texture)
    _, _, err = command("init", photos)
    assert "Images are kept together by" in " ".join(err.split())
    assert set(orchestrator.plan("study.yaml")["status"]) == {"todo"}


@pytest.mark.slow
def test_new_images_show_which_accuracy_and_thresholds_apply(tmp_path, command):
    photos = write_noise(tmp_path / "photos", "{label}/{code}_{shot}.jpg")
    for file in photos.glob("*/*_4.jpg"):
        (tmp_path / "same" / file.parent.name).mkdir(parents=True, exist_ok=True)
        file.rename(tmp_path / "same" / file.relative_to(photos))
    write_noise(tmp_path / "other", seed=1)
    overrides = TINY_FIT["overrides"] | {"trust.accept": 80, "trust.escape": 20}
    assert orchestrator.fit(photos, "model", **TINY_FIT | {"overrides": overrides}).accepted_share == 0
    accepted = {}
    for new in ("same", "other"):
        answer = json.loads(command("predict", "model", new, "--triage", "-o", f"{new}.csv", "--json")[1])
        checked = json.loads(command("evaluate", "model", new, "--triage", "--json")[1])["triage"]
        accepted[new] = 100 * answer["decisions"].get("accept", 0) / answer["classified"]
        assert answer["expected_accuracy"] == pytest.approx(
            orchestrator.evaluate("model", new).class_accuracy, abs=12
        )
        assert checked["overall"]["accepted"] == pytest.approx(accepted[new])
    assert (accepted["same"] > 30, accepted["other"]) == (True, 0)
    few = orchestrator.load_model("model").predict([next(Path("same").glob("*/*"))], triage=True)
    assert few.attrs["expected_accuracy"] < 60


def test_reels_are_kept_whole_where_authors_cross_them(tmp_path, command):
    manifest = write_noise(tmp_path / "photos", FLAT, {"author": "author", "reel": "code"})
    found = checked(command, manifest)
    assert (found["grouped_by"], found["groups"]) == (["reel"], GROUPS)


@pytest.mark.slow
def test_renaming_files_changes_nothing_that_fit_states(tmp_path):
    photos = write_scenes(tmp_path / "photos", [30, 20, 10])
    folds = []
    for workspace in ("first", "second"):
        orchestrator.fit(photos, "model", workspace=workspace, **TINY_FIT)
        split = latest_split(workspace)
        folds.append({(photos / row.image).read_bytes(): row.fold for row in split.itertuples()})
        for file in list(photos.glob("*/*")):
            file.rename(file.with_stem(file.stem[::-1]))
    assert folds[0] == folds[1]


def test_each_class_has_its_own_stretches_where_each_counts_from_one(tmp_path, command):
    photos = write_noise(tmp_path / "photos", "{label}/{number:05}.jpg")
    scene_of = {}
    for folder in photos.iterdir():
        for place, file in enumerate(sorted(folder.iterdir())):
            scene_of[f"{folder.name}/a{place}.jpg"] = int(file.stem) // 5
            file.rename(folder / f"a{place}.jpg")
    command("split", photos, "-o", "split.csv", "--folds", 5)
    split = pd.read_csv("split.csv")
    assert split["group"].nunique() == 5 * CLASSES
    assert split.groupby(split["image"].map(scene_of))["fold"].nunique().max() == 1


def test_independent_images_are_left_alone(tmp_path, images, command):
    assert checked(command, images)["grouped_by"] == []
    assert checked(command, write_scenes(tmp_path / "scenes", [60, 40, 20, 5]))["grouped_by"] == []


def test_none_turns_it_all_off(tmp_path, command):
    photos = write_noise(tmp_path / "photos", "{label}/{code}_jpg.rf.{random}.jpg", {"burst": "code"})
    assert checked(command, photos, "--set", "collection.columns.group=none")["grouped_by"] == []


@pytest.mark.parametrize("key", ["group_pattern=/(u\\d+)/", "group_level=2"])
def test_a_pattern_or_a_level_names_the_groups(key, tmp_path, command):
    photos = write_noise(tmp_path / "photos", "{label}/{code}/{random}.jpg")
    assert checked(command, photos, "--annotations-only", "--set", f"collection.{key}")["groups"] == GROUPS


@pytest.mark.parametrize("pattern", ["(", "u\\d+", "(zebra)"])
def test_a_pattern_that_gives_no_group_is_refused(pattern, images, command):
    status, _, err = command("check", images, "--set", f"collection.group_pattern={pattern}")
    assert (status, "collection.group_pattern" in err) == (2, True)


def patients(tmp_path, header):
    """Each patient has two images of each of three classes, and each visit has two patients."""
    rows = [(f"{n}.jpg", f"c{n % 3}", f"p{n // 6}", f"v{n // 12}") for n in range(360)]
    pd.DataFrame(rows, columns=["image", "label", header, "round"]).to_csv(tmp_path / "m.csv", index=False)
    return tmp_path / "m.csv"


@pytest.mark.parametrize(("header", "sides"), [("patient_id", 1), ("site", 1), ("group", 1), ("author", 3)])
def test_only_photographers_are_held_out_class_by_class(header, sides, tmp_path, command):
    command(
        "split", patients(tmp_path, header), "-o", "s.csv", "--annotations-only", "--test", 10, "--val", 10
    )
    used = pd.read_csv("s.csv").query("split != 'unused'")
    assert used.groupby("group")["split"].nunique().max() == sides


def test_several_group_columns_are_all_kept_whole(tmp_path, command):
    flags = ["--annotations-only", "--set", "collection.columns.group=[patient, round]"]
    found = checked(command, patients(tmp_path, "patient"), *flags)
    assert (found["grouped_by"], found["groups"]) == (["patient", "round"], 30)


def test_the_column_that_is_left_is_named(tmp_path, command):
    _, _, err = command(
        "check", write_noise(tmp_path / "photos", **WAYS_TO_HIDE["a known column beside it"][0])
    )
    assert "Only 'patient_id' is kept whole" in " ".join(err.split())


def test_a_given_split_stays_and_its_leaks_are_counted(tmp_path, command):
    photos = write_noise(tmp_path / "photos", "{shot}/{label}/{random}.jpg")
    (photos / "0").rename(photos / "test")
    for shot in "1234":
        shutil.copytree(photos / shot, photos / "train", dirs_exist_ok=True)
        shutil.rmtree(photos / shot)
    _, _, err = command("split", photos, "-o", "s.csv", "--source", "given", "--val", 0)
    split = pd.read_csv("s.csv")
    assert split["split"].equals(split["image"].str.partition("/")[0].rename("split"))
    assert "60 of 60 test images" in " ".join(err.split())


@pytest.mark.parametrize(("number", "is_copy"), [(3, True), (4, False)])
@pytest.mark.parametrize("degrees", [-15, 2, 7])
def test_a_copy_that_is_turned_a_little_is_a_copy(number, is_copy, degrees):
    turned = scene(0, number).rotate(degrees, Image.Resampling.BICUBIC)
    assert match_pixels(small_grey(scene(0, 3)), small_grey(turned)).is_copy == is_copy


# The loop


def write_corrections(file, rows):
    pd.DataFrame(rows, columns=["image", "label"]).to_csv(file, index=False)
    return file


@pytest.mark.slow
@pytest.mark.parametrize("way", ["select", "review"])
def test_an_added_image_keeps_its_site(way, tmp_path, command, monkeypatch):
    for name, first in (("photos", 0), ("pile", 100)):
        files = sorted(write_scenes(tmp_path / name, [20, 20], first, flat=True).iterdir())
        rows = [(file.name, file.name[:2], f"{name}-{number % 5}") for number, file in enumerate(files)]
        pd.DataFrame(rows, columns=["image", "label", "site"]).to_csv(f"{name}/all.csv", index=False)
    orchestrator.fit("photos/all.csv", "model", **TINY_FIT)
    if way == "select":
        orchestrator.select("model", "pile/all.csv", n=40, output="page")
        chosen = pd.read_csv("page/selected.csv")["image"].tolist()
    else:
        command("predict", "model", "pile/all.csv", "--triage", "-o", "p.csv")
        orchestrator.review("p.csv", "page")
        chosen = [str(tmp_path / "pile" / name) for name in pd.read_csv("p.csv")["image"]]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another-machine"))
    corrections = write_corrections("c.csv", [(image, Path(image).name[:2]) for image in chosen])
    orchestrator.fit("photos/all.csv", "model", corrections=corrections)

    site_of = pd.read_csv("pile/all.csv").set_index("image")["site"]
    groups = latest_split("runs/fit-all").set_index("image")["group"][chosen]
    assert groups.tolist() == [site_of[Path(image).name] for image in chosen] != []


def test_an_added_image_takes_the_station_of_its_folder(tmp_path, command):
    for station in ("StationA", "StationB"):
        write_scenes(tmp_path / "photos" / station, [3, 3], first=ord(station[-1]) * 10)
    added = [
        next(write_scenes(tmp_path / "pile" / name, [1], ord(name[-1]), flat=True).iterdir())
        for name in ("StationA", "StationC")
    ]
    corrections = write_corrections("c.csv", [(file, "c0") for file in added])
    command("split", "photos", "-o", "s.csv", "--folds", 2, "--set", f"collection.corrections={corrections}")
    assert pd.read_csv("s.csv").set_index("image")["group"][list(map(str, added))].tolist() == [
        "StationA",
        "StationC",
    ]


def test_labels_of_images_that_have_moved_stop_the_command_until_it_is_told_where(tmp_path, command):
    photos = write_scenes(tmp_path / "photos", [3, 3])
    write_scenes(tmp_path / "archive" / "pile", [1], first=50, flat=True)
    corrections = write_corrections("c.csv", [(tmp_path / "pile/c0-50.jpg", "c0")])
    status, _, err = command("fit", photos, "-o", "model", "--corrections", corrections, *TINY_FLAGS)
    flags = ["--set", f"collection.corrections={corrections}", "--set", "collection.moved_to=archive"]
    assert (status, "collection.moved_to" in err) == (2, True)
    assert checked(command, photos, *flags)["images"] == 7


def test_dropping_an_image_drops_its_identical_copies(tmp_path, command):
    photos = write_scenes(tmp_path / "photos", [3, 3])
    shutil.copy(photos / "c0/c0-0.jpg", photos / "c0/same.jpg")
    corrections = write_corrections("c.csv", [("c0/c0-0.jpg", "")])
    assert checked(command, photos, "--set", f"collection.corrections={corrections}")["images"] == 5


@pytest.mark.slow
def test_a_round_of_corrections_outlives_its_file(tmp_path):
    photos = write_scenes(tmp_path / "photos", [6, 6])
    first, second = sorted(write_scenes(tmp_path / "pile", [2], first=50, flat=True).iterdir())
    orchestrator.fit(photos, "model", corrections=write_corrections("c.csv", [(first, "c0")]), **TINY_FIT)
    assert (
        orchestrator.fit(photos, "model", corrections=write_corrections("c.csv", [(second, "c0")])).images
        == 14
    )
    Path("c.csv").unlink()
    assert orchestrator.fit(photos, "model").images == 14
    assert orchestrator.fit(photos, "model", forget=True, **TINY_FIT).images == 12


@pytest.mark.slow
def test_two_collections_of_one_name_have_a_workspace_each(tmp_path):
    north, south = (
        write_scenes(tmp_path / name / "photos", [4, 4], len(name)) for name in ("north", "south-east")
    )
    studies = [orchestrator.fit(photos, "model", **TINY_FIT).study for photos in (north, south, north, south)]
    assert studies[0] == studies[2] != studies[1] == studies[3]


def test_evaluate_leads_with_the_class_averaged_accuracy_and_gives_each_class(tmp_path, command):
    orchestrator.fit(write_scenes(tmp_path / "photos", [8, 8]), "model", **TINY_FIT)
    new = write_scenes(tmp_path / "new", [10, 1], first=50)
    (new / "c0/c0-50.jpg").rename(new / "c1/c0-50.jpg")
    _, out, _ = command("evaluate", "model", new, "-o", "classes.csv")
    assert out.startswith("Class-averaged accuracy 75.0% on 11 images")
    assert pd.read_csv("classes.csv").fillna("").to_numpy().tolist() == [
        ["c1", 2, 50, "c0"],
        ["c0", 9, 100, ""],
    ]
