"""Readings that are tested against the files, and advice that is tried before it is given."""

import json
import re

import pandas as pd
import pytest
import yaml
from PIL import ExifTags, Image

from orchestrator.planning.loading import load_options
from search_spaces.errors import BadInput
from storage.collection.camera_trap_formats import check_times
from storage.collection.loading import load_collection
from tests.storage.test_layouts import read, touch
from tests.storage.test_readers import write
from tests.support import picture

FISH = ("cod", "eel", "ray")


def photo(folder, name, size=(40, 30), taken=None):
    exif = Image.Exif()
    if taken:
        exif[ExifTags.Base.DateTime] = taken
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    picture(0, len(list(folder.rglob("*"))), size).save(folder / name, exif=exif)
    return name


def sheet(file, header, rows):
    pd.DataFrame(rows, columns=header.split()).to_csv(file, index=False)
    return file


def loaded(path, **settings):
    return load_collection(
        load_options(str(path), {f"collection.{key}": value for key, value in settings.items()}).collection
    )


@pytest.mark.parametrize(
    ("header", "left", "right"),
    [
        ("x1 y1 x2 y2", (0, 0, 20, 15), (20, 15, 40, 30)),
        ("bbox_x bbox_y bbox_width bbox_height", (0, 0, 20, 15), (20, 15, 20, 15)),
        ("x_center y_center w h", (0.25, 0.25, 0.5, 0.5), (0.75, 0.75, 0.5, 0.5)),
        ("bbox", ("[0, 0, 20, 15]",), ("[20.0, 15.0, 20.0, 15.0]",)),
    ],
)
def test_each_box_of_a_table_is_a_sample(tmp_path, header, left, right):
    rows = [(photo(tmp_path, "a.jpg"), "cod", *left), ("a.jpg", "eel", *right)]
    table = loaded(sheet(tmp_path / "m.csv", f"file label {header}", rows)).table
    assert table[["image", "label"]].to_numpy().tolist() == [
        ["a.jpg#xywh=0,0,0.5,0.5", "cod"],
        ["a.jpg#xywh=0.5,0.5,0.5,0.5", "eel"],
    ]


@pytest.mark.parametrize("cell", ["", "#REF!", "inf"])
def test_a_box_with_a_broken_number_is_not_taken_for_the_whole_frame(tmp_path, cell):
    rows = [(photo(tmp_path, "a.jpg"), "cod", 0, 0, 20, 15), ("a.jpg", "eel", cell, 15, 40, 30)]
    with pytest.raises(BadInput, match=r"a box of a\.jpg is not four numbers"):
        loaded(sheet(tmp_path / "m.csv", "file label xmin ymin xmax ymax", rows))


def test_a_place_beside_the_frames_size_is_no_box(tmp_path):
    rows = [(photo(tmp_path, f"{n}.jpg"), FISH[n % 3], 5000 + n, 900 - n, 40, 30) for n in range(6)]
    assert "#" not in "".join(
        loaded(sheet(tmp_path / "m.csv", "file label x y width height", rows)).table["image"]
    )


def test_rows_under_a_first_row_take_its_label_and_stay_together(tmp_path):
    rows = [
        (f"sku{n // 3}", "" if n % 3 else FISH[n // 3 % 3], photo(tmp_path, f"{n}.jpg")) for n in range(18)
    ]
    table = loaded(sheet(tmp_path / "m.csv", "article class photo", rows)).table
    assert (len(table), table.groupby("group")["label"].agg(["size", "nunique"]).to_numpy().tolist()) == (
        18,
        [[3, 1]] * 6,
    )


def test_a_site_that_is_labelled_in_part_gives_its_label_to_nothing(tmp_path):
    rows = [(f"s{n // 6}", FISH[n % 3] if n % 6 < 4 else "", photo(tmp_path, f"{n}.jpg")) for n in range(18)]
    assert len(loaded(sheet(tmp_path / "m.csv", "site label file", rows)).table) == 12


@pytest.mark.parametrize("has_other_classes", [True, False])
def test_a_folder_named_like_masks_is_judged_by_its_files(tmp_path, has_other_classes):
    if has_other_classes:
        names = [f"{label}/{n}.jpg" for label in ("image", "label", "bottle") for n in range(4)]
    else:
        names = [f"{label}/{label}{n}.jpg" for label in FISH for n in range(4)]
        names += [f"masks/{name.split('/')[1][:-3]}png" for name in names]
    assert read(touch(tmp_path, names)).table["label"].value_counts().tolist() == [4, 4, 4]


def write_package(folder, media, observations, media_file="media.csv"):
    sheet(folder / media_file, *media)
    sheet(folder / "observations.csv", *observations)
    sheet(folder / "deployments.csv", "deploymentID locationID", [("d", "reef")])
    return folder


def test_an_event_inside_another_takes_only_its_own_frames(tmp_path):
    at = "2024-05-31T10:00:{:02}Z".format
    media = [(f"m{n}", "d", at(n), f"{n}.jpg") for n in range(0, 50, 10)]
    events = [("d", at(0), at(40), "animal", "cod"), ("d", at(10), at(20), "animal", "eel")]
    write_package(
        tmp_path,
        ("mediaID deploymentID timestamp filePath", media),
        ("deploymentID eventStart eventEnd observationType scientificName", events),
    )
    assert read(tmp_path).table["label"].tolist() == ["cod", "eel", "eel", "cod", "cod"]


def test_a_package_from_before_version_1_is_joined_by_its_sequences(tmp_path):
    write_package(
        tmp_path,
        (
            "multimedia_id deployment_id sequence_id file_path",
            [(n, "d", f"s{n // 2}", f"{n}.jpg") for n in range(4)],
        ),
        ("sequence_id observation_type scientific_name", [("s0", "animal", "cod"), ("s1", "animal", "eel")]),
        "multimedia.csv",
    )
    assert read(tmp_path).table["label"].tolist() == ["cod", "cod", "eel", "eel"]


def test_observations_that_match_no_image_are_named_as_the_cause(tmp_path):
    write_package(
        tmp_path,
        ("mediaID deploymentID filePath", [(1, "d", "1.jpg")]),
        ("visit observationType scientificName", [("v", "animal", "cod")]),
    )
    with pytest.raises(BadInput, match="can be matched to an image"):
        read(tmp_path)


def test_photographers_come_from_a_table_that_describes_an_id(tmp_path):
    rows = [(photo(tmp_path, f"{n}.jpg"), FISH[n // 2 % 3], n // 2, 7 + n // 2 % 3) for n in range(24)]
    sheet(tmp_path / "finds.csv", "find_id recorded_by", [(n, f"p{n // 3}") for n in range(12)])
    sheet(tmp_path / "taxa.csv", "taxon_id author", [(7, "Linnaeus"), (8, "Linnaeus"), (9, "Cuvier")])
    collection = loaded(sheet(tmp_path / "photos.csv", "file label find_id taxon_id", rows))
    assert sorted(set(collection.table["group"])) == ["p0", "p1", "p2", "p3"]


def test_a_list_of_objects_beside_the_folders_gives_their_photographers(tmp_path):
    names = [photo(tmp_path, f"{FISH[n % 3]}/{n}.jpg") for n in range(12)]
    write(
        tmp_path,
        {
            "credits.json": json.dumps(
                [{"file": name, "creator": f"p{n // 3}"} for n, name in enumerate(names)]
            )
        },
    )
    assert loaded(tmp_path).table["group"].nunique() == 4


def test_a_list_has_its_class_in_the_column_that_the_others_follow_from(tmp_path):
    lines = [f"{photo(tmp_path, f'{n}.jpg')} {n % 3} {n % 3 // 2}" for n in range(9)]
    write(tmp_path, {"list.txt": "\n".join(["#name class family", *lines])})
    assert read(tmp_path / "list.txt").table["label"].tolist() == list("012012012")


def test_folders_that_repeat_three_subfolders_are_stations_only_if_their_files_agree(tmp_path):
    for root, sizes in (("traps", [(40, 30)] * 3), ("web", [(40, 30), (30, 40), (36, 36)])):
        for outer in ("north", "south"):
            for inner, size in zip(FISH, sizes, strict=True):
                photo(tmp_path / root, f"{outer}/{inner}/1.jpg", size)
    assert set(read(tmp_path / "traps").table["label"]) == set(FISH)
    with pytest.raises(BadInput, match=r"collection\.level: 1 .*collection\.level: 2"):
        read(tmp_path / "web")


def two_label_columns(folder):
    rows = [(photo(folder, f"{n}.jpg"), FISH[n % 3], "fish", f"k{n % 2}") for n in range(6)]
    return sheet(folder / "m.csv", "file species class category", rows), 2


def unknown_boxes(folder):
    rows = [(photo(folder, f"{n}.jpg"), FISH[n % 3], 1, 2, 3, 4) for n in range(9)] + [
        ("0.jpg", "eel", 5, 6, 7, 8)
    ]
    return sheet(folder / "m.csv", "file label a b c d", rows), 1


def unrelated_numbers(folder):
    lines = [f"{photo(folder, f'{n}.jpg')} {n % 3} {n % 2}" for n in range(12)]
    return write(folder, {"list.txt": "\n".join(lines)}) / "list.txt", 2


def shards_and_a_table(folder):
    rows = [(photo(folder, f"part_{n % 3}/{n}.jpg"), FISH[n // 4]) for n in range(12)]
    sheet(folder / "about.csv", "file what", rows)
    return folder, 2


def a_split_beside_a_class(folder):
    for name in (f"{part}/{fish}/1.jpg" for part in ("train", "val") for fish in FISH):
        photo(folder, name)
    photo(folder, "extra/1.jpg")
    return folder, 1


def tables_in_a_folder_of_their_own(folder):
    rows = [(photo(folder / "images", f"{n}.jpg"), FISH[n % 3]) for n in range(12)]
    (folder / "labels").mkdir()
    for name, some in (("all", rows), ("some", rows[:4]), ("others", rows[4:8])):
        sheet(folder / f"labels/{name}.csv", "file label", some)
    return folder, 1


def columns_between_spaces(folder):
    lines = [f"{photo(folder, f'{n}.jpg')}   {n % 3}.0   {FISH[n % 2]}" for n in range(9)]
    return write(folder, {"labels.csv": "\n".join(lines)}), 2


def two_sizes(folder):
    rows = [(photo(folder / size, f"{n}.jpg"), FISH[n % 3]) for size in ("small", "large") for n in range(6)]
    return sheet(folder / "m.csv", "file label", rows[:6]), 2


@pytest.mark.parametrize(
    "case",
    [
        two_label_columns,
        unknown_boxes,
        unrelated_numbers,
        shards_and_a_table,
        a_split_beside_a_class,
        two_sizes,
        tables_in_a_folder_of_their_own,
        columns_between_spaces,
    ],
)
def test_each_setting_that_a_refusal_offers_works(tmp_path, case):
    path, offers = case(tmp_path)
    with pytest.raises(BadInput) as refusal:
        loaded(path)
    advice = [
        re.findall(r"collection\.([\w.]+): (\S+?)\.?(?= |$)", offer)
        for offer in str(refusal.value).split("; or ")
    ]
    assert len(advice) == offers, refusal.value
    for offer in advice:
        settings = {
            key: yaml.safe_load(value) if key in ("level", "boxes") else value for key, value in offer
        }
        start = settings.pop("path", None) or settings.pop("train", path)
        assert loaded(start, **settings).table["label"].nunique() > 1


@pytest.mark.parametrize(
    ("taken", "day"), [("2024:01:02", "2024-01-02"), ("2024:02:01", "2024-02-01"), (None, None)]
)
def test_exif_says_whether_the_day_comes_first(tmp_path, taken, day):
    rows = [
        (photo(tmp_path, f"{n}.jpg", taken=taken and f"{taken} 1{n}:00:00"), FISH[n], f"01/02/2024 1{n}:00")
        for n in range(3)
    ]
    file = sheet(tmp_path / "m.csv", "file label datetime", rows)
    assert len(loaded(file).table) == 3  # no result here depends on it
    if day:
        assert read(file).table["time"][0] == f"{day} 10:00:00"
    else:
        with pytest.raises(BadInput, match="the day or the month first"):
            list(check_times(read(file).table))
