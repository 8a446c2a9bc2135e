"""Boxes, bursts and ranks, from the annotations to the predictions."""

import io
import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from PIL import ExifTags, Image
from scipy.special import softmax

import orchestrator
from orchestrator.prediction.unlabelled import find_unlabelled_images
from search_spaces.config.study import Source
from search_spaces.errors import BadInput
from storage.collection.loading import load_collection
from storage.collection.samples import read_sample
from storage.runtime import centre_crop, decode
from tests.storage.test_readers import rows, write
from tests.support import picture

pytestmark = pytest.mark.slow

LEFT = [0.0, 0.25, 0.25, 0.5]
RIGHT = [0.75, 0.25, 0.25, 0.5]
SPECIES = ["Strix aluco", "Strix uralensis", "Pica pica"]


def frame(file, animals, number, seconds=0):
    """Save a grey frame with a patch of each animal's colour in its box."""
    image = Image.new("RGB", (128, 64), "grey")
    for label, box in animals:
        image.paste(picture(label, number, (32, 32)), (round(128 * box[0]), 16))
    exif = Image.Exif()
    exif[ExifTags.Base.DateTime] = f"2024:05:01 10:{seconds // 60:02}:{seconds % 60:02}"
    file.parent.mkdir(parents=True, exist_ok=True)
    image.save(file, exif=exif)


@pytest.fixture
def survey(tmp_path):
    """Six sites, each with frames of two species at once, as COCO with boxes."""
    images, annotations = [], []
    for number in range(36):
        animals = [(number % 3, LEFT), ((number + 1) % 3, RIGHT)]
        name = f"site{number % 6}/{number}.png"
        frame(tmp_path / "survey" / name, animals, number)
        images.append({"id": number, "file_name": name, "width": 128, "height": 64, "location": number // 6})
        for label, box in animals:
            annotations.append({"image_id": number, "category_id": label, "bbox": [128 * box[0], 16, 32, 32]})
    images.append({"id": 99, "file_name": "nothing.png", "location": 0})
    annotations.append({"image_id": 99, "category_id": 3})
    categories = [{"id": index, "name": name, "genus": name.split()[0]} for index, name in enumerate(SPECIES)]
    document = {
        "images": images,
        "annotations": annotations,
        "categories": [*categories, {"id": 3, "name": "empty"}],
    }
    return write(tmp_path / "survey", {"labels.json": json.dumps(document)}) / "labels.json"


@pytest.fixture
def model(survey, study, run_here, command, tmp_path):
    file = study(
        {"e": {"method": "probe"}}, collection=str(survey), split={"folds": 2, "scope": "collection"}
    )
    run_here(file)
    assert command("export", file, "e", "-o", tmp_path / "model")[0] == 0
    return tmp_path / "model"


@pytest.fixture
def pile(tmp_path):
    """A burst of two frames, and then an empty frame, a person and a failure, with the detector's file."""
    seen = {"a.png": [(0, LEFT), (2, RIGHT)], "b.png": [(0, RIGHT)], "c.png": [], "d.png": [], "e.png": []}
    for number, (name, animals) in enumerate(seen.items()):
        frame(tmp_path / "pile/cam" / name, animals, 100 + number, seconds=[0, 5, 600, 1200, 1800][number])
    detections = {
        name: [{"category": "1", "conf": 0.9, "bbox": box} for _, box in seen[name]] for name in seen
    }
    detections["c.png"] = [{"category": "1", "conf": 0.05, "bbox": LEFT, "classifications": [["7", 0.5]]}]
    detections["d.png"] = [{"category": "2", "conf": 0.9, "bbox": LEFT}]
    detections["e.png"] = None
    entries = [{"file": f"D:\\field\\cam\\{name}", "detections": found} for name, found in detections.items()]
    document = {"images": entries, "detection_categories": {"1": "animal", "2": "person"}, "info": {}}
    write(tmp_path, {"md.json": json.dumps(document)})
    return [tmp_path / "pile", "--detections", tmp_path / "md.json"]


def test_each_labelled_box_is_a_sample_with_its_own_pixels(survey):
    collection = load_collection(Source(path=str(survey)))
    assert len(collection.table) == 72
    assert collection.excluded.to_numpy().tolist() == [["nothing.png", "an empty frame"]]
    data, _ = read_sample(collection.root / "site0/0.png#xywh=0.75,0.25,0.25,0.5")
    assert decode(data).tobytes() == picture(1, 0, (32, 32)).tobytes()
    with pytest.raises(BadInput, match=r"72 of 73 images would be left out \(listed under two labels"):
        load_collection(Source(path=str(survey), boxes=False), annotations_only=True)


@pytest.mark.parametrize("options", [[], ["--scope", "class"], ["--set", "collection.columns.group=none"]])
def test_all_boxes_of_a_frame_stay_on_one_side(survey, command, tmp_path, options):
    assert command("split", survey, "-o", tmp_path / "s.csv", "--test", 3, "--val", 2, *options)[0] == 0
    used = pd.read_csv(tmp_path / "s.csv").query("split != 'unused'")
    assert {"train", "test"} <= set(used["split"])
    assert used.groupby(used["image"].str.partition("#")[0])["split"].nunique().max() == 1
    if not options:
        assert used.groupby("group")["split"].nunique().max() == 1


def test_bursts_come_from_ids_or_else_from_times_at_one_camera(tmp_path):
    times = ["10:00:00", "10:00:40", "10:01:20", "10:05:00"]
    lines = [
        f"{site}{index}.jpg,owl,{site},2024-05-01 {time},"
        for site in "ab"
        for index, time in enumerate(times)
    ]
    lines += ["a8.jpg,owl,a,,7", "a9.jpg,owl,a,,7", "b8.jpg,owl,b,,7"]
    file = write(tmp_path, {"m.csv": "\n".join(["file,species,site,datetime,sequence_id", *lines])}) / "m.csv"
    table = load_collection(Source(path=str(file)), annotations_only=True).table.query("burst != ''")
    bursts = sorted(table.groupby("burst")["image"].agg(" ".join))
    assert bursts == ["a0.jpg a1.jpg a2.jpg", "a8.jpg a9.jpg", "b0.jpg b1.jpg b2.jpg"]


def test_a_camtrap_dp_package_takes_events_and_no_machines_labels(tmp_path):
    media = "mediaID,deploymentID,timestamp,filePath\n" + "".join(
        f"m{minute},d1,2024-05-01T12:0{minute}:00+02:00,{minute}.jpg\n" for minute in range(5)
    )
    observations = (
        "deploymentID,mediaID,eventID,eventStart,eventEnd,observationType,scientificName,classificationMethod\n"
        "d1,,e1,2024-05-01T10:00:00Z,2024-05-01T10:02:00Z,animal,Pica pica,human\n"
        "d1,m1,e1,,,blank,,human\nd1,m2,e1,,,animal,Strix aluco,machine\nd1,m3,,,,animal,Strix aluco,machine\n"
    )
    write(
        tmp_path,
        {
            "media.csv": media,
            "observations.csv": observations,
            "deployments.csv": "deploymentID,locationID\nd1,Ford",
        },
    )
    assert rows(tmp_path, columns=("image", "label", "group", "reason")) == [
        ["0.jpg", "Pica pica", "Ford", ""],
        ["1.jpg", "", "Ford", "an empty frame"],
        ["2.jpg", "Pica pica", "Ford", ""],
        ["3.jpg", "Strix aluco", "Ford", "labelled only by a machine"],
        ["4.jpg", "", "Ford", ""],
    ]


def test_detections_give_a_labelled_collection_its_boxes(pile, tmp_path):
    write(tmp_path / "pile", {"m.csv": "file,label\n" + "".join(f"cam/{name}.png,owl\n" for name in "abcde")})
    collection = load_collection(Source(path=str(tmp_path / "pile/m.csv"), detections=str(pile[-1])))
    assert len(collection.table) == 3
    assert collection.excluded["reason"].tolist() == [
        "an empty frame",
        "a person or a vehicle",
        "the detector failed on it",
    ]


def test_a_pile_keeps_its_sites_apart_and_finds_one_stations_detections(tmp_path):
    entries = [
        {"file": f"{site}/1.jpg", "detections": [{"category": "1", "conf": 1, "bbox": box}]}
        for site, box in (("A", LEFT), ("B", RIGHT))
    ]
    write(
        tmp_path,
        {
            "B/1.jpg": "",
            "md.json": json.dumps({"images": entries}),
            "m.csv": "file,site,sequence_id\na,S1,1\nb,S2,1\n",
        },
    )
    one_station = find_unlabelled_images([str(tmp_path / "B")], Source(detections=str(tmp_path / "md.json")))
    assert one_station.samples["box"].tolist() == ["0.75,0.25,0.25,0.5"]
    assert (
        find_unlabelled_images([str(tmp_path / "m.csv")], Source(), needs_bursts=True)
        .samples["burst"]
        .is_unique
    )


@pytest.mark.usefixtures("without_mlflow")
def test_the_report_gives_accuracy_at_each_rank(study, command, tmp_path):
    write(
        tmp_path,
        {"ranks.csv": "Label;Kind\n" + "".join(f"c{index};{'ab'[index // 3]}\n" for index in range(6))},
    )
    file = study({"e": {"method": "probe"}})
    assert command("run", file, "--in-process", "--set", "collection.taxonomy=ranks.csv")[0] == 0
    table = pd.read_csv(tmp_path / "runs/study/report/tables/ranks.csv").set_index("Rank")
    (predictions,) = map(pd.read_csv, tmp_path.glob("runs/study/trials/*/predictions.csv"))
    is_right = (predictions["label"] < "c3") == (predictions["predicted"] < "c3")
    assert table.loc["Kind", "Accuracy (%)"].startswith(f"{100 * is_right.mean():.1f}")


def test_predict_classifies_each_detected_animal_and_can_answer_by_burst(model, pile, command):
    status, out, err = command("predict", model, *pile)
    by_box = pd.read_csv(io.StringIO(out))
    assert status == 0, err
    assert by_box[["image", "x"]].to_numpy().tolist() == [
        ["cam/a.png", 0],
        ["cam/a.png", 0.75],
        ["cam/b.png", 0.75],
    ]
    assert by_box["predicted"][1] == "Pica pica"
    assert "1 left out (an empty frame)" in err
    by_burst = orchestrator.predict(model, pile[0], detections=pile[-1], bursts=True)
    assert by_burst[["predicted", "probability", "burst"]].nunique().tolist() == [1, 1, 1]


def test_megadetectors_format_keeps_the_detectors_entries(model, pile, command):
    document = json.loads(command("predict", model, *pile, "--format", "megadetector")[1])
    first, _, empty, person, failed = document["images"]
    assert document["info"]["format_version"] == "1.6"
    assert first["file"] == "D:\\field\\cam\\a.png"
    assert (
        document["classification_categories"][first["detections"][1]["classifications"][0][0]] == "Pica pica"
    )
    assert "classifications" not in empty["detections"][0] | person["detections"][0]
    assert failed["failure"]


def test_camtrap_dp_observations_are_marked_as_a_machines(model, pile, command):
    status, out, err = command("predict", model, *pile, "--format", "camtrap-dp")
    table = pd.read_csv(io.StringIO(out))
    assert status == 0, err
    assert table["observationType"].tolist() == ["animal"] * 3 + ["blank", "human", "unclassified"]
    assert set(table["classificationMethod"]) == {"machine"}
    assert table["observationID"].is_unique
    assert table["eventStart"][2] == "2024-05-01T10:00:05Z"


def test_camtrap_dp_refuses_images_without_a_time(model, images, command):
    assert "have none in their EXIF" in command("predict", model, images / "c0", "--format", "camtrap-dp")[2]


def test_the_onnx_model_predicts_the_same(study, run_here, command, backbones, images, tmp_path):
    experiment = {"method": "adapter", "training": {"max_epochs": 1}}
    file = study({"e": experiment}, model={"name": str(backbones / "dinov2"), "image_size": 48})
    run_here(file)
    status, _, err = command("export", file, "e", "-o", tmp_path / "model", "--onnx")
    assert status == 0, err
    about = json.loads((tmp_path / "model/model.onnx.json").read_text())
    files = sorted(images.glob("*/000.png"))
    crops = [
        centre_crop(decode(file.read_bytes()), 48, about["crop_pct"], about["interpolation"])
        for file in files
    ]
    pixels = ((np.stack(crops) / 255 - about["mean"]) / about["std"]).transpose(0, 3, 1, 2).astype(np.float32)
    (scores,) = onnxruntime.InferenceSession(tmp_path / "model/model.onnx").run(None, {"pixels": pixels})
    expected = orchestrator.predict(tmp_path / "model", *files)
    assert [about["label_names"][index] for index in scores.argmax(axis=1)] == expected["predicted"].tolist()
    assert softmax(scores, axis=1).max(axis=1) == pytest.approx(expected["probability"], abs=1e-3)
    command("export", file, "e", "-o", tmp_path / "model")
    assert not (tmp_path / "model/model.onnx").exists()
