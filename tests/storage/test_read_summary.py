"""Every row and file is accounted for. A collection is read rightly or refused, and never misread."""

import csv
import io
import json
import random
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import ExifTags, Image

from search_spaces.config.study import Columns, Source
from search_spaces.errors import BadInput
from storage.collection.loading import load_collection
from storage.collection.samples import read_sample
from storage.fs.paths import StoragePath
from storage.runtime import decode
from tests.storage.test_layouts import touch
from tests.storage.test_readers import rows, write

BIRDS = ["owl", "jay", "tit"]


def load(path, **source):
    return load_collection(Source(path=str(path), **source), annotations_only=True)


def labels(path, **source):
    return dict(load(path, **source).table[["image", "label"]].to_numpy())


def table(*lines, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(lines)
    return text.getvalue()


# Rows


@pytest.mark.parametrize("odd", ["gull, lesser", "gull|tern", "class", "a;b;c"])
def test_no_row_of_a_table_without_a_header_is_taken_for_a_title(tmp_path, odd):
    lines = [(f"{number}.jpg", odd if number == 20 else "owl") for number in range(30)]
    assert labels(write(tmp_path, {"m.csv": table(*lines)}) / "m.csv") == dict(lines)


def test_merged_cells_label_all_their_rows_and_their_export_is_refused(tmp_path):
    lines = [("Species", "File"), *((BIRDS[n // 3] if n % 3 == 0 else "", f"{n}.jpg") for n in range(9))]
    book = openpyxl.Workbook()
    for line in lines:
        book.active.append(line)
    for first in (2, 5, 8):
        book.active.merge_cells(f"A{first}:A{first + 2}")
    book.save(tmp_path / "m.xlsx")
    assert labels(tmp_path / "m.xlsx") == {f"{n}.jpg": BIRDS[n // 3] for n in range(9)}
    with pytest.raises(BadInput, match=r"6 of 9 .* fill it down"):
        load(write(tmp_path, {"m.csv": table(*lines)}) / "m.csv")


def test_a_bare_na_is_missing_only_where_text_is_quoted(tmp_path):
    text = '"image","label"\n"1.jpg","NA"\n"2.jpg",NA\n"3.jpg","owl"\n"4.jpg","owl"\n'
    assert labels(write(tmp_path, {"m.csv": text}) / "m.csv") == {
        "1.jpg": "NA",
        "3.jpg": "owl",
        "4.jpg": "owl",
    }


def test_the_books_balance(tmp_path):
    touch(tmp_path, [f"img/{n}.jpg" for n in range(7)] + ["masks/0.png", "test/9.jpg", "img/draft.jpg"])
    lines = [(f"{n}.jpg", BIRDS[n % 3] if n < 5 else "", "predicted" if n == 0 else "ok") for n in range(7)]
    write(
        tmp_path, {"m.csv": table(("file", "label", "annotation_status"), *lines), "notes.txt": "hello there"}
    )
    read_summary = load(tmp_path, exclude="draft.*").read_summary
    assert read_summary.rows == {"used": 4, "no label": 2, "labelled only by a machine": 1}
    assert sorted(read_summary.other_images.values()) == [1, 1, 1]
    assert (read_summary.annotation_files["m.csv"], len(read_summary.annotation_files)) == ("read", 2)


def test_a_label_file_that_leaves_most_images_over_is_refused(tmp_path):
    touch(tmp_path, [f"{n}.jpg" for n in range(10)])
    write(tmp_path, {"m.csv": "file,label\n0.jpg,owl\n1.jpg,jay\n"})
    with pytest.raises(BadInput, match="8 of the 10 images"):
        load(tmp_path)
    assert len(labels(tmp_path / "m.csv")) == 2


# Rows and their files


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        (("dir", "filename"), lambda folder, name: (folder, name)),
        (("path",), lambda folder, name: (f"/content/drive/cards/{folder}/{name}",)),
        (("path",), lambda folder, name: (f"D:\\cards\\{folder}\\{name}",)),
        (("id", "site"), lambda folder, name: (name[:-4], folder)),
    ],
)
def test_each_row_finds_its_own_file_where_cameras_count_alike(tmp_path, header, cells):
    files = {
        (folder, f"IMG_{n}.JPG"): BIRDS[(n + count) % 3]
        for folder, count in (("east", 9), ("west", 2))
        for n in range(count)
    }
    touch(tmp_path, [f"cards/{folder}/{name}" for folder, name in files])
    write(
        tmp_path,
        {"m.csv": table((*header, "label"), *((*cells(*file), label) for file, label in files.items()))},
    )
    assert labels(tmp_path / "m.csv") == {
        f"cards/{folder}/{name}": label for (folder, name), label in files.items()
    }


def test_names_that_cameras_share_are_refused_without_their_folders(tmp_path):
    files = [f"east/{n}.jpg" for n in range(9)] + ["west/0.jpg", "west/1.jpg"]
    lines = [(Path(file).name, BIRDS[number % 3]) for number, file in enumerate(files)]
    with pytest.raises(BadInput, match="a column of their folders"):
        load(write(touch(tmp_path, files), {"m.csv": table(("file", "label"), *lines)}) / "m.csv")


def test_a_missing_file_is_not_replaced_by_its_namesake(tmp_path):
    touch(tmp_path, ["a/1.jpg", "a/2.jpg", "b/2.jpg"])
    write(tmp_path, {"m.csv": "file,label\na/1.jpg,owl\na/2.jpg,owl\nb/2.jpg,jay\nb/1.jpg,jay\n"})
    assert labels(tmp_path / "m.csv")["b/1.jpg"] == "jay"


# Classes


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["batch_1/1.jpg", "batch_2/2.jpg"], "look like batches"),
        (["100RECNX/1.jpg", "101RECNX/2.jpg"], "look like batches"),
        (["group0041/0041/1.jpg", "group1300/1300/2.jpg"], "look like batches"),
        (["images/1.jpg", "no_label/2.jpg"], "no labels"),
        (["signs/0/1.jpg", "signs/1/2.jpg", "examples/3.jpg"], "collection.path: .*signs if"),
        (["raw/owl/1.jpg", "split/train/owl/1.jpg", "split/val/jay/2.jpg"], "not laid out alike"),
        (
            [f"{shoe}/{view}/1.jpg" for shoe in ("boot", "clog") for view in ("top", "left", "sole")],
            "level: 1 .*level: 2",
        ),
        (
            [f"{place}/{kind}/1.jpg" for place in ("Leeds", "York") for kind in ("benign", "cancer")],
            "level: 1 .*level: 2",
        ),
    ],
)
def test_folders_that_may_not_be_the_classes_are_refused(tmp_path, files, message):
    with pytest.raises(BadInput, match=message):
        load(touch(tmp_path, files))


def test_lists_of_bare_names_find_the_files_of_their_own_parts(tmp_path):
    files = {"train/a.jpg": "0", "train/b.jpg": "1", "val/a.jpg": "1", "val/b.jpg": "0"}
    write(touch(tmp_path, files), {"train.txt": "a.jpg 0\nb.jpg 1\n", "val.txt": "a.jpg 1\nb.jpg 0\n"})
    assert labels(tmp_path) == files


def test_class_folders_inside_download_parts_are_one_set_of_classes(tmp_path):
    files = {"part_1/owl/1.jpg": "owl", "part_1/jay/2.jpg": "jay", "part_2/owl/3.jpg": "owl"}
    assert labels(touch(tmp_path, files)) == files


def test_a_table_that_may_divide_the_images_otherwise_is_named(tmp_path):
    lines = [(f"{'north' if n < 4 else 'south'}/{n}.jpg", BIRDS[n % 2]) for n in range(8)]
    write(touch(tmp_path, dict(lines)), {"seen.csv": table(("file", "animal"), *lines)})
    with pytest.raises(
        BadInput, match=r"seen\.csv may have others.*collection\.columns\.label.*collection\.form"
    ):
        load(tmp_path)
    assert labels(tmp_path, columns=Columns(label="animal")) == dict(lines)


def test_a_table_of_patients_gives_class_folders_their_groups(tmp_path):
    lines = [(f"{BIRDS[n // 4]}/{n}.jpg", f"p{n % 3}") for n in range(8)]
    write(touch(tmp_path, dict(lines)), {"about.csv": table(("file", "patient"), *lines)})
    assert rows(tmp_path) == sorted([file, file[:3], patient] for file, patient in lines)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"annotations.xml": '<annotations><image name="a/1.jpg"/><image name="b/2.jpg"/></annotations>'},
            "CVAT",
        ),
        ({"a/1.xml": "<annotation><object/></annotation>"}, "Pascal VOC"),
        ({"a/1.txt": "0 0.5 0.5 0.1 0.1"}, "YOLO"),
        ({"a/1.json": '{"shapes": [], "imagePath": "1.jpg"}'}, "LabelMe"),
    ],
)
def test_annotations_that_are_not_read_are_named(tmp_path, files, message):
    with pytest.raises(BadInput, match=message):
        load(write(touch(tmp_path, ["a/1.jpg", "a/2.jpg"]), files))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("file,class,order,taxon_name\n1,Aves,Strigiformes,owl\n", ["owl"]),
        ("file,genus,species\n1,Parus,major\n2,Dendrocopos,major\n", ["Parus major", "Dendrocopos major"]),
    ],
)
def test_a_rank_is_not_taken_for_the_label(tmp_path, text, expected):
    assert list(labels(write(tmp_path, {"m.csv": text}) / "m.csv").values()) == expected


# Masks


@pytest.mark.parametrize(
    "mask",
    ["{label}/masks/{n}.png", "{label}/{n}_mask.png", "{label}/{n}.png", "ground_truth/{label}/{n}_gt.png"],
)
def test_masks_are_passed_over(tmp_path, mask):
    photos = {f"{label}/{n}.jpg": label for label in BIRDS for n in range(3)}
    touch(tmp_path, [*photos, *(mask.format(label=label, n=n) for label in BIRDS for n in range(3))])
    assert labels(tmp_path) == photos


def test_a_class_called_mask_and_downloads_that_share_a_number_are_no_masks(tmp_path):
    for name, size in (("mask/1.jpg", 8), ("no_mask/1.jpg", 8), ("no_mask/1.png", 9)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (size, size)).save(tmp_path / name)
    assert len(labels(tmp_path)) == 3


@pytest.mark.parametrize("pattern", ["drafts", "*/drafts/*", "**/x*.jpg", "owl/drafts/"])
def test_exclude_passes_over_files_in_folders_and_in_tables(tmp_path, pattern):
    files = {"owl/1.jpg": "owl", "jay/2.jpg": "jay", "owl/drafts/x3.jpg": "owl"}
    write(touch(tmp_path / "photos", files).parent, {"m.csv": table(("file", "label"), *files.items())})
    assert (
        len(labels(tmp_path / "photos", exclude=pattern))
        == len(labels(tmp_path / "m.csv", exclude=pattern))
        == 2
    )


# The standards


def test_darwin_core_s_own_type_several_files_and_a_declared_encoding(tmp_path):
    meta = """<archive xmlns="http://rs.tdwg.org/dwc/text/">
      <core encoding="ISO-8859-1" rowType="x/Occurrence"><files><location>a.csv</location><location>b.csv</location>
        </files><id index="0"/><field index="1" term="x/scientificName"/></core>
      <extension rowType="x/Multimedia"><files><location>m.csv</location></files><coreid index="0"/>
        <field index="1" term="x/identifier"/><field index="2" term="x/type"/></extension></archive>"""
    media = "1,http://x/1,http://purl.org/dc/dcmitype/StillImage\n2,http://x/2,dcmitype:StillImage\n"
    write(
        tmp_path,
        {"meta.xml": meta, "a.csv": "1,héron\n".encode("latin-1"), "b.csv": "2,pie\n", "m.csv": media},
    )
    assert sorted(labels(tmp_path).values()) == ["héron", "pie"]


def test_camtrap_dp_s_tables_are_where_its_package_says(tmp_path):
    paths = {"media": ["t/m1.csv", "t/m2.csv"], "observations": "t/o.csv", "deployments": "t/d.csv"}
    files = {
        "datapackage.json": json.dumps(
            {"resources": [{"name": name, "path": path} for name, path in paths.items()]}
        ),
        "t/m1.csv": "mediaID,deploymentID,filePath\n1,d,1.jpg\n",
        "t/m2.csv": "mediaID,deploymentID,filePath\n2,d,2.jpg\n",
        "t/o.csv": "mediaID,observationType,scientificName\n1,animal,owl\n2,animal,jay\n",
        "t/d.csv": "deploymentID,locationID\nd,ford\n",
    }
    assert labels(write(tmp_path, files)) == {"1.jpg": "owl", "2.jpg": "jay"}


def test_a_detection_of_an_unlisted_category_is_an_error(tmp_path):
    found = {
        "images": [{"file": "owl/1.jpg", "detections": [{"category": "9", "conf": 1, "bbox": [0, 0, 1, 1]}]}]
    }
    write(touch(tmp_path / "photos", ["owl/1.jpg"]).parent, {"found.json": json.dumps(found)})
    with pytest.raises(BadInput, match="category '9'"):
        load(tmp_path / "photos", detections=str(tmp_path / "found.json"))


@pytest.mark.parametrize(
    ("orientation", "upright_box"), [*((number, None) for number in range(1, 9)), (6, [30, 10, 20, 20])]
)
def test_a_box_holds_its_object_however_exif_turns_the_image(tmp_path, orientation, upright_box):
    stored = Image.new("RGB", (120, 60), "blue")
    stored.paste("red", (10, 10, 30, 30))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored.save(tmp_path / "1.jpg", exif=exif, quality=98)
    width, height = (60, 120) if upright_box else (120, 60)
    document = {
        "images": [{"id": 1, "file_name": "1.jpg", "width": width, "height": height}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": upright_box or [10, 10, 20, 20]}],
    }
    (sample,) = labels(write(tmp_path, {"c.json": json.dumps(document)}) / "c.json")
    assert np.asarray(decode(read_sample(StoragePath(f"{tmp_path}/{sample}"))[0]))[..., 0].mean() > 220


# At random


def lay_out(folder, rng):
    """Write a collection with odd levels, stray tables, masks and titles. Return each photograph's true label."""
    names = rng.sample(["owl", "blue jay", "gull, lesser", "tit", "crow", "007", "rook"], rng.randint(2, 5))
    has_table = rng.random() < 0.55
    plans = [
        "{label}",
        "{part}/{label}",
        "{batch}/{label}",
        "{label}/{batch}",
        "{station}/{label}",
        "{label}/{station}",
    ]
    plans += ["{label}/images", "{label}/{view}", "{place}/{label}"]
    plans += ["", "images", "{batch}", "{station}", "{place}", "{part}"] * 2 * has_table
    plan = rng.choice(["", "download/", "a/b/"]) + rng.choice(plans)
    mask = rng.choice(
        [None, None, "{folder}/{stem}_mask.png", "{folder}/{stem}.png", "{folder}/masks/{stem}.png"]
    )
    truth = {}
    for number in range(rng.randint(8, 12) * len(names)):
        label = names[number % len(names)]
        levels = {
            "part": rng.choice(["train", "train", "val"]),
            "batch": f"upload_{rng.randint(1, 3)}",
            "station": f"cam{rng.randint(1, 4)}",
            "view": rng.choice(["front", "side", "back"]),
            "place": rng.choice(["marsh", "ridge"]),
        }
        place = plan.format(label=label, **levels).strip("/") or "."
        truth[str(Path(place, f"p{number}.jpg"))] = label
        touch(
            folder,
            [f"{place}/p{number}.jpg", *([mask.format(folder=place, stem=f"p{number}")] if mask else [])],
        )
    if has_table:
        spell = rng.choice(
            [
                str,
                lambda path: Path(path).name,
                lambda path: Path(path).stem,
                lambda path: path.replace("/", "\\"),
            ]
        )
        header = rng.choice([[("file", "label")], [("Photo", "Species")], [("picture", "animal")], []])
        title = rng.choice([[], [], [("Survey of 2024",), ()], [("Birds, by hand", "")]])
        lines = [(spell(path), label) for path, label in rng.sample(sorted(truth.items()), len(truth))]
        name = rng.choice(["labels.csv", "meta/seen.csv"])
        write(folder, {name: table(*title, *header, *lines, delimiter=rng.choice(",;\t"))})
    if rng.random() < 0.4:
        stray = rng.choice(
            [
                [("file", "width"), *((Path(path).name, rng.choice([640, 480])) for path in truth)],
                [("site", "lat"), ("marsh", 52.1)],
            ]
        )
        write(folder, {"about.csv": table(*stray)})
    return truth


@pytest.mark.slow
def test_no_collection_that_is_laid_out_at_random_is_misread(tmp_path):
    outcomes = {}
    for seed in range(150):
        truth = lay_out(tmp_path / str(seed), random.Random(seed))
        try:
            collection = load(tmp_path / str(seed))
        except BadInput:
            outcomes[seed] = "refused"
            continue
        read = {
            (collection.root / image).url: label
            for image, label in collection.table[["image", "label"]].to_numpy()
        }
        outcomes[seed] = (
            "right"
            if read == {f"{tmp_path}/{seed}/{path}": label for path, label in truth.items()}
            else "misread"
        )
    assert [seed for seed, outcome in outcomes.items() if outcome == "misread"] == []
    assert pd.Series(outcomes).eq("right").mean() > 0.6
