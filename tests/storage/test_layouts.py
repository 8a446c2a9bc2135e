"""Folders as their owners arrange them, and the exports of other programs."""

import json
import unicodedata
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from search_spaces.config.study import Columns, Source
from search_spaces.errors import BadInput
from storage.collection.annotations import read_annotations
from tests.storage.test_readers import rows, write


def touch(folder, names):
    return write(folder, dict.fromkeys(names, "x"))


def read(path, **source):
    return read_annotations(Source(path=str(path), **source))


def labels_and_groups(path, **source):
    return sorted({tuple(row) for row in rows(path, columns=("label", "group"), **source)})


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["zip/data/owl/1.jpg", "zip/data/jay/1.jpg"], [("jay", ""), ("owl", "")]),
        (["seg_train/seg_train/owl/1.jpg", "seg_train/seg_train/jay/1.jpg"], [("jay", ""), ("owl", "")]),
        (["Training set/owl/1.jpg", "test_images/jay/1.jpg"], [("jay", ""), ("owl", "")]),
        (["train/1.jpg", "bus/1.jpg"], [("bus", ""), ("train", "")]),
        (["owl/images/1.jpg", "jay/images/1.jpg"], [("jay", ""), ("owl", "")]),
        (
            ["owl/male/1.jpg", "owl/female/1.jpg", "jay/male/1.jpg", "jay/female/1.jpg"],
            [("jay", ""), ("owl", "")],
        ),
        (
            ["owl/2020/1.jpg", "owl/2021/1.jpg", "jay/2020/1.jpg", "jay/2021/1.jpg"],
            [("jay", ""), ("owl", "")],
        ),
        (
            ["owl/cam1/1.jpg", "owl/cam2/1.jpg", "jay/cam1/1.jpg", "jay/cam2/1.jpg"],
            [("jay", ""), ("owl", "")],
        ),
        (["CT01/owl/1.jpg", "CT02/jay/1.jpg"], [("jay", "CT02"), ("owl", "CT01")]),
        (
            ["oak/leaf/1.jpg", "oak/bark/1.jpg", "ash/leaf/1.jpg", "ash/bark/1.jpg"],
            [("ash", ""), ("oak", "")],
        ),
        (["cams/1.jpg", "traps/1.jpg"], [("cams", ""), ("traps", "")]),
        (
            [f"{place}/{bird}/1.jpg" for bird in ("jay", "owl", "tit") for place in ("marsh", "ridge")],
            [(bird, place) for bird in ("jay", "owl", "tit") for place in ("marsh", "ridge")],
        ),
    ],
)
def test_the_level_of_the_classes_is_found(tmp_path, files, expected):
    assert labels_and_groups(touch(tmp_path, files)) == expected


def test_an_unclear_level_is_named_and_can_be_set(tmp_path):
    touch(tmp_path, ["owls/barn/1.jpg", "owls/tawny/1.jpg", "crows/jay/1.jpg"])
    assert "collection.level: 2" in read(tmp_path).notes[0]
    assert labels_and_groups(tmp_path, level=2) == [("barn", ""), ("jay", ""), ("tawny", "")]
    with pytest.raises(BadInput, match="that many folders deep"):
        read(tmp_path, level=3)


def test_stations_without_species_are_no_classes(tmp_path):
    touch(tmp_path, ["StationA/1.jpg", "StationB/1.jpg", "meta.xml"])
    with pytest.raises(BadInput, match="look like camera stations"):
        read(tmp_path)
    assert labels_and_groups(tmp_path, level=1) == [("StationA", ""), ("StationB", "")]


def test_a_label_file_wins_over_folders_that_say_otherwise(tmp_path):
    touch(tmp_path, ["north/1.jpg", "north/2.jpg", "south/1.jpg", "south/2.jpg"])
    write(
        tmp_path,
        {"tags.csv": "file,species\nnorth/1.jpg,owl\nnorth/2.jpg,jay\nsouth/1.jpg,jay\nsouth/2.jpg,owl\n"},
    )
    assert labels_and_groups(tmp_path) == [("jay", ""), ("owl", "")]
    assert labels_and_groups(tmp_path, form="folders") == [("north", ""), ("south", "")]


def test_a_label_file_that_agrees_with_the_folders_gives_their_groups(tmp_path):
    touch(tmp_path, ["owl/1.jpg", "jay/1.jpg"])
    write(tmp_path, {"m.csv": "file,species,site\nowl/1.jpg,Strix,a\njay/1.jpg,Garrulus,b\n"})
    assert labels_and_groups(tmp_path) == [("jay", "b"), ("owl", "a")]
    assert "m.csv" in read(tmp_path).notes[0]


def test_images_that_were_moved_between_class_folders_keep_their_new_class(tmp_path):
    touch(tmp_path, ["owl/1.jpg", "owl/2.jpg", "jay/3.jpg"])
    write(tmp_path, {"old.csv": "file,species\nowl/1.jpg,owl\nowl/2.jpg,jay\njay/3.jpg,jay\n"})
    assert [row[1] for row in rows(tmp_path)] == ["jay", "owl", "owl"]


@pytest.mark.parametrize(
    ("header", "value"), [("box", '"10,10,20,20"'), ("event_id", "spring"), ("thumb.jpg", "x")]
)
def test_a_column_that_only_sounds_special_changes_nothing(tmp_path, header, value):
    lines = [f"image,label,{header}", *(f"{number}.jpg,owl,{value}" for number in range(60))]
    table = read(write(tmp_path, {"m.csv": "\n".join(lines)}) / "m.csv").table
    assert table[["image", "burst"]].to_numpy().tolist() == [[f"{number}.jpg", ""] for number in range(60)]


def test_a_competitions_ids_find_their_files_in_the_right_part(tmp_path):
    touch(tmp_path, ["train_images/1.png", "train_images/2.jpg", "test_images/1.png", "test_images/2.jpg"])
    write(
        tmp_path,
        {"train.csv": "id,label\n1,owl\n2,jay\n", "sample_submission.csv": "id,label\n1,jay\n2,owl\n"},
    )
    assert rows(tmp_path) == [["train_images/1.png", "owl", ""], ["train_images/2.jpg", "jay", ""]]


def test_two_folders_that_could_hold_the_images_are_both_named(tmp_path):
    touch(tmp_path, ["small/1.jpg", "large/1.jpg"])
    with pytest.raises(BadInput, match=r"large/ or small/.*images_root"):
        read(write(tmp_path, {"m.csv": "file,label\n1.jpg,owl\n"}) / "m.csv")


def test_each_part_may_have_its_own_label_file(tmp_path):
    touch(tmp_path, ["train/a.jpg", "train/b.jpg", "train/c.jpg", "valid/a.jpg", "valid/b.jpg"])
    one_hot = "filename, owl, jay\na.jpg, 1, 0\nb.jpg, 0, 1\n"
    write(tmp_path, {"train/_classes.csv": one_hot + "c.jpg, 0, 0\n", "valid/_classes.csv": one_hot})
    assert rows(tmp_path, columns=("image", "label", "split")) == [
        ["train/a.jpg", "owl", "train"],
        ["train/b.jpg", "jay", "train"],
        ["train/c.jpg", "", "train"],
        ["valid/a.jpg", "owl", "val"],
        ["valid/b.jpg", "jay", "val"],
    ]


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("a.jpg,3,\nb.jpg,4,\n", [["a.jpg", "3", ""], ["b.jpg", "4", ""]]),
        (
            "url,image_url,scientific_name,common_name,user_login\nhttp://x/1,http://x/1.jpg,Strix aluco,Owl,ann\n",
            [["http://x/1.jpg", "Strix aluco", "ann"]],
        ),
        (
            "deployment_id,filename,location,class,family,genus,species\n"
            "d1,1.JPG,gs://b/1.jpg,Aves,Paridae,Parus,major\nd2,1.JPG,gs://b/2.jpg,Aves,Picidae,,\n",
            [["gs://b/1.jpg", "Parus major", "d1"], ["gs://b/2.jpg", "Picidae", "d2"]],
        ),
        (
            "File,RelativePath,Species\n1.JPG,s1\\may,owl\n1.JPG,s2\\may,owl\n",
            [["s1/may/1.JPG", "owl", "s1"], ["s2/may/1.JPG", "owl", "s2"]],
        ),
    ],
)
def test_exports_are_known_by_their_headers(tmp_path, table, expected):
    assert rows(write(tmp_path, {"export.csv": table}) / "export.csv") == expected


def test_deployments_at_one_place_are_one_group(tmp_path):
    images = "deployment_id,location,genus,species\nd1,gs://b/1.jpg,Parus,major\nd2,gs://b/2.jpg,Pica,pica\n"
    write(tmp_path, {"images.csv": images, "deployments.csv": "deployment_id,placename\nd1,Ford\nd2,Ford\n"})
    assert labels_and_groups(tmp_path / "images.csv") == [("Parus major", "Ford"), ("Pica pica", "Ford")]


def test_parquet_may_hold_the_images_and_the_class_names(tmp_path):
    table = pa.table(
        {"image": [{"bytes": b"one", "path": "1.jpg"}, {"bytes": b"two", "path": None}], "label": [1, 0]}
    )
    features = {"info": {"features": {"label": {"names": ["jay", "owl"], "_type": "ClassLabel"}}}}
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(features)}), tmp_path / "a.parquet"
    )
    annotations = read(tmp_path / "a.parquet")
    contents = [(annotations.root / image).read() for image in annotations.table["image"]]
    assert list(zip(contents, annotations.table["label"], strict=True)) == [(b"one", "owl"), (b"two", "jay")]


def test_a_darwin_core_archive_is_read_as_its_meta_file_says(tmp_path):
    meta = """<archive xmlns="http://rs.tdwg.org/dwc/text/">
      <core fieldsTerminatedBy=";" rowType="x/Occurrence"><files><location>seen.csv</location></files>
        <id index="1"/><field index="0" term="x/scientificName"/><field term="x/recordedBy" default="Ann"/></core>
      <extension fieldsTerminatedBy="\\t" ignoreHeaderLines="1" rowType="x/Multimedia">
        <files><location>pictures.tsv</location></files><coreid index="0"/><field index="1" term="x/accessURI"/>
      </extension></archive>"""
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("meta.xml", meta)
        archive.writestr("seen.csv", '"Strix; aluco";7\nPica pica;8\n')
        archive.writestr("pictures.tsv", "id\tlink\n8\thttp://x/a\n7\thttp://x/b\n")
    assert rows(tmp_path / "a.zip") == [
        ["http://x/a", "Pica pica", "Ann"],
        ["http://x/b", "Strix; aluco", "Ann"],
    ]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([{"data": {}, "annotations": []}], "Label Studio"),
        ({"images": [], "detection_categories": {}}, "collection.detections"),
        (
            {"images": [{"id": 1, "file_name": "a"}, {"id": 1, "file_name": "b"}]},
            "image ids '1' are repeated",
        ),
        (
            {
                "images": [{"id": 1, "file_name": "a"}],
                "annotations": [{"image_id": 1, "category_id": 9}],
                "categories": [{"id": 1, "name": "owl"}],
            },
            "category ids '9'",
        ),
    ],
)
def test_json_that_cannot_be_trusted_is_refused_with_its_cause(tmp_path, document, message):
    with pytest.raises(BadInput, match=message):
        read(write(tmp_path, {"a.json": json.dumps(document)}) / "a.json")


def test_one_name_in_several_spellings_is_one_label_or_group(tmp_path):
    decomposed = unicodedata.normalize("NFD", "héron,Zoë Li")
    table = f"image,label,group\n1,héron,Zoë Li\n2,{decomposed}\n3,héron,zoë\u00a0li\n"
    assert labels_and_groups(write(tmp_path, {"m.csv": table}) / "m.csv") == [("héron", "Zoë Li")]


def test_a_name_with_one_spelling_stays_as_it_was_typed(tmp_path):
    decomposed = unicodedata.normalize("NFD", "héron")
    assert labels_and_groups(write(tmp_path, {"m.csv": f"image,label\n1,{decomposed}\n"}) / "m.csv") == [
        (decomposed, "")
    ]


def test_what_looks_missing_stays_text_until_the_user_says_so(tmp_path):
    file = write(tmp_path, {"m.csv": "image,label,site\n1,NA,a\n2,owl,NA\n"}) / "m.csv"
    assert sum("collection.missing" in note for note in read(file).notes) == 2
    assert rows(file, missing=("NA",)) == [["1", "", "a"], ["2", "owl", ""]]


def test_a_text_file_of_commas_without_a_header_needs_its_label_named(tmp_path):
    file = write(tmp_path, {"train.txt": "a.jpg, 4, 0\nb.jpg, 5, 0\n"}) / "train.txt"
    with pytest.raises(BadInput, match="the label could be column 2 or 3"):
        read(file)
    assert read(file, columns=Columns(label="2")).table["label"].tolist() == ["4", "5"]


def test_a_column_that_names_a_unit_is_the_group(tmp_path):
    file = write(tmp_path, {"m.csv": "image,label,sender_id\n1,owl,7\n2,owl,7\n3,jay,8\n"}) / "m.csv"
    assert read(file).table["group"].tolist() == ["7", "7", "8"]


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("datetime", ["31/01/2024 23:59:50", "01/02/2024 00:00:10", "02/01/2024 00:00:20"]),
        ("datetime", ["1/31/2024 11:59:50 PM", "2/1/2024 12:00:10 AM", "1/2/2024 12:00:20 AM"]),
        ("timestamp", ["31.01.2024 23:59:50", "01.02.2024 00:00:10", "02.01.2024 00:00:20"]),
        ("Date,Time", ["31-Jan-2024,23:59:50", "1 February 2024,00:00:10", "2 Jan 24,00:00:20"]),
    ],
)
def test_times_as_people_type_them_give_bursts(tmp_path, header, times):
    rows = "".join(f"{number},owl,a,{time}\n" for number, time in enumerate(times))
    file = write(tmp_path, {"m.csv": f"image,label,site,{header}\n{rows}"}) / "m.csv"
    assert read(file).table["burst"].factorize()[0].tolist() == [0, 0, 1]


def test_times_that_are_not_read_get_a_warning(tmp_path):
    file = write(tmp_path, {"m.csv": "image,label,site,datetime\n1,owl,a,at dusk\n"}) / "m.csv"
    assert "give no bursts" in read(file).notes[0]


def test_groups_of_one_image_get_a_warning(tmp_path):
    file = write(tmp_path, {"m.csv": "image,label,location\n1,owl,a\n2,owl,b\n3,jay,c\n"}) / "m.csv"
    assert "protect nothing" in read(file).notes[0]
