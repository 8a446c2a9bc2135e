import json
import zipfile

import pandas as pd
import pytest

from search_spaces.config.study import Columns, Source
from search_spaces.errors import BadInput
from storage.collection.annotations import read_annotations
from storage.fs.paths import StoragePath
from storage.fs.tables import write_csv

CLEAN = "path,species,photographer\na/1.jpg,NA,Ann\nb/2.jpg,007,Bö\n"
ROWS = [["a/1.jpg", "NA", "Ann"], ["b/2.jpg", "007", "Bö"]]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def rows(path=None, columns=("image", "label", "group"), **source):
    table = read_annotations(Source(path=path and str(path), **source)).table
    return sorted(table[list(columns)].to_numpy().tolist())


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("/", "\\"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",\n"),
        "Birds of 2024, by species\n\n" + CLEAN,
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("path,species,photographer", '"File Name","SPECIES","Photographer"'),
        CLEAN.replace("a/1", "./a//1"),
        CLEAN + "path,species,photographer\n",
    ],
)
@pytest.mark.parametrize("name", ["m.csv", "m.txt"])
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, text, name):
    assert rows(write(tmp_path, {name: text}) / name) == ROWS


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "xlsx"])
def test_typed_formats_give_text(tmp_path, ending):
    table = pd.DataFrame({"image": ["1.jpg", "2.jpg"], "class": ["NA", "007"], "site": [12, None]})
    file = tmp_path / f"m.{ending}"
    if ending == "jsonl":
        table.astype({"site": "Int64"}).to_json(file, orient="records", lines=True)
    else:
        table.to_parquet(file) if ending == "parquet" else table.to_excel(file, index=False, startrow=2)
    assert rows(file) == [["1.jpg", "NA", "12"], ["2.jpg", "007", ""]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,species,class\na,b,c\n", "'species' or 'class'. No choice of collection.columns.label"),
        ("path,kind\na,b\n", "no labels.*path, kind.*collection.columns.label"),
        ("path,label\n", "lists no images"),
        ("", "no column of image paths"),
        ("title\npath,label\na,b\nc,d,e\n", "line 4"),
        ('path,label\na,"b\nc,d"\n', "stray quotation mark"),
        (CLEAN.encode("cp1252"), "line 3: the text is not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_manifest_names_the_cause(tmp_path, content, message):
    with pytest.raises(BadInput, match=message):
        rows(write(tmp_path, {"m.csv": content}) / "m.csv")


def test_columns_settle_a_choice(tmp_path):
    file = write(tmp_path, {"m.csv": "foto,species,class,site\na,b,c,d\n"}) / "m.csv"
    table = read_annotations(
        Source(path=str(file), columns=Columns(image="Foto", label="class", group="none"))
    ).table
    assert table[["image", "label", "group"]].to_numpy().tolist() == [["a", "c", ""]]


def test_case_makes_a_warning_for_labels_and_one_group_for_groups(tmp_path):
    file = write(tmp_path, {"m.csv": "image,label,group\n1,Owl,ann\n2,owl,Ann\n"}) / "m.csv"
    annotations = read_annotations(Source(path=str(file)))
    assert annotations.table["label"].nunique() == 2
    assert annotations.table["group"].nunique() == 1
    assert "'Owl', 'owl'" in annotations.notes[0]


def test_formulas_are_written_as_text_and_read_back(tmp_path):
    labels = ["=1+1", "'=x", "@home", "-1", "+a", "it's"]
    write_csv(StoragePath(str(tmp_path / "m.csv")), pd.DataFrame({"image": list("abcdef"), "label": labels}))
    assert (tmp_path / "m.csv").read_text().splitlines()[1:5] == ["a,'=1+1", "b,''=x", "c,'@home", "d,-1"]
    assert [row[1] for row in rows(tmp_path / "m.csv")] == labels


def test_absolute_paths_become_relative(tmp_path):
    file = write(tmp_path, {"m.csv": "image,label\n/data/x/a/1.jpg,a\n/data/x/b/2.jpg,b\n"}) / "m.csv"
    annotations = read_annotations(Source(path=str(file)))
    assert (annotations.root.url, list(annotations.table["image"])) == ("/data/x", ["a/1.jpg", "b/2.jpg"])


def test_folders_nest_and_clutter_is_silent(tmp_path):
    clutter = [
        ".DS_Store",
        "a/Thumbs.db",
        "a/._1.JPG",
        "__MACOSX/a/1.jpg",
        "a/.ipynb_checkpoints/1.jpg",
        "a/1.xmp",
        "a/1.jpg~",
    ]
    clutter += ["README", "a/desktop.ini", "@eaDir/1.jpg", "runs/s/workspace.json", "runs/s/report/f.png"]
    write(tmp_path, dict.fromkeys(["a/1.JPG", "a/deep/2.jpeg", "b [x]/3.WebP", *clutter], ""))
    assert rows(tmp_path, ("image", "label")) == [
        ["a/1.JPG", "a"],
        ["a/deep/2.jpeg", "a"],
        ["b [x]/3.WebP", "b [x]"],
    ]
    assert read_annotations(Source(path=str(tmp_path))).notes == ()


def test_folders_under_parts(tmp_path):
    write(tmp_path, dict.fromkeys(["train/a/1.jpg", "train/b/2.jpg", "val/a/3.jpg"], ""))
    expected = [["train/a/1.jpg", "a", "train"], ["train/b/2.jpg", "b", "train"], ["val/a/3.jpg", "a", "val"]]
    assert rows(tmp_path, ("image", "label", "split")) == expected
    assert (
        rows(None, ("image", "label", "split"), train=str(tmp_path / "train"), val=str(tmp_path / "val"))
        == expected
    )


@pytest.mark.parametrize(
    "files",
    [{"1.jpg": "", "2.jpg": ""}, {"t.json": json.dumps({"images": [{"id": 1, "file_name": "1.jpg"}]})}],
)
def test_no_labels_is_said(tmp_path, files):
    with pytest.raises(BadInput, match="has no labels"):
        rows(write(tmp_path, files))


def test_an_ambiguous_folder_names_the_choices(tmp_path):
    with pytest.raises(BadInput, match=r"'a\.csv', 'b\.tsv'.*collection\.path"):
        rows(write(tmp_path, {"a.csv": CLEAN, "b.tsv": CLEAN}))


def test_nabirds_splits_at_the_first_space(tmp_path):
    files = {"images.txt": "x 1/a b.jpg\ny 2/c.jpg\n", "image_class_labels.txt": "y 2\nx 1\n"}
    files |= {"classes.txt": "1 Snow Goose (Blue)\n2 Brant\n", "photographers.txt": "x Ann B. Cole\ny \n"}
    assert rows(write(tmp_path, files)) == [
        ["1/a b.jpg", "Snow Goose (Blue)", "Ann B. Cole"],
        ["2/c.jpg", "Brant", ""],
    ]
    assert read_annotations(Source(path=str(tmp_path / "images.txt"))).root.url == f"{tmp_path}/images"


@pytest.mark.parametrize("key", ["rights_holder", "location"])
def test_coco_joins_on_image_id(tmp_path, key):
    document = {
        "images": [{"id": 7, "file_name": "7.jpg", key: 0}, {"id": "8", "file_name": "8.jpg", key: "x"}],
        "annotations": [
            {"image_id": "8", "category_id": 1},
            {"image_id": 7, "category_id": 0},
            {"image_id": 7, "category_id": 0},
        ],
        "categories": [{"id": 1, "name": "fox"}, {"id": 0, "name": "empty"}],
    }
    assert rows(write(tmp_path, {"c.json": json.dumps(document)}) / "c.json") == [
        ["7.jpg", "empty", "0"],
        ["8.jpg", "fox", "x"],
    ]


def test_lists_in_separate_files(tmp_path):
    write(tmp_path, {"train.txt": "x/a b.jpg 10\n\n", "test.txt": "y/c.jpg 2\r\n"})
    found = rows(
        None, ("image", "label", "split"), train=str(tmp_path / "train.txt"), test=str(tmp_path / "test.txt")
    )
    assert found == [["x/a b.jpg", "10", "train"], ["y/c.jpg", "2", "test"]]


def test_imagenet(tmp_path):
    solution = "ImageId,PredictionString\nV_1,n02 1 2 3 4 n02 5 6 7 8\n"
    write(tmp_path, {"train/n01/n01_1.JPEG": "", "val/V_1.JPEG": "", "LOC_val_solution.csv": solution})
    assert rows(tmp_path, ("image", "label", "split")) == [
        ["train/n01/n01_1.JPEG", "n01", "train"],
        ["val/V_1.JPEG", "n02", "val"],
    ]


def test_a_macaulay_export(tmp_path):
    export = """ML Catalog Number,Format,Common Name,Scientific Name,Recordist,Parent Species
11,Photo,Junco (Oregon),J. h.,Ann,Junco
12,Audio,Wren,T. a.,Bo,
13,Photo,Wren,T. a.,Bo,
"""
    write(tmp_path, {"ml.csv": export, "media/ML11.png": "", "13.jpg": ""})
    assert rows(tmp_path / "ml.csv") == [["13.jpg", "Wren", "Bo"], ["media/ML11.png", "Junco", "Ann"]]


def test_a_site_is_one_group_however_its_number_was_stored(tmp_path):
    lines = '{"image": "a", "label": "x", "site": 12}\r{"image": "b", "label": "x", "site": 12.0}\r'
    assert rows(write(tmp_path, {"m.jsonl": lines}) / "m.jsonl") == [["a", "x", "12"], ["b", "x", "12"]]


def test_a_darwin_core_archive(tmp_path):
    files = {
        "occurrence.txt": "gbifID\tremarks\tspecies\trecordedBy\n"
        '2\t"open quote\tPica pica\tBo\n1\t\tParus major\tAnn\n',
        "multimedia.txt": "gbifID\ttype\tidentifier\n1\tStillImage\thttp://127.0.0.1/1\n2\tSound\tx\n2\tstill image \thttp://127.0.0.1/2\n",
    }
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    expected = [["http://127.0.0.1/1", "Parus major", "Ann"], ["http://127.0.0.1/2", "Pica pica", "Bo"]]
    assert rows(write(tmp_path / "unpacked", files)) == rows(tmp_path / "a.zip") == expected
    assert read_annotations(Source(path=str(tmp_path / "a.zip"))).notes == (
        "Rows of the format 'Sound' are left out: 1.",
    )


def test_linked_class_folders_are_followed_once(tmp_path):
    write(tmp_path, {"c/a/1.jpg": "", "elsewhere/2.jpg": ""})
    (tmp_path / "c/z").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "c/a/loop").symlink_to(tmp_path / "c")
    assert rows(tmp_path / "c", ("image", "label")) == [["a/1.jpg", "a"], ["z/2.jpg", "z"]]


def test_a_part_beside_another_folder_is_not_taken_for_a_class(tmp_path):
    with pytest.raises(BadInput, match=r"split or a class.*collection\.train"):
        rows(write(tmp_path, dict.fromkeys(["training/a/1.jpg", "validation/b/2.jpg", "extra/3.jpg"], "")))


def test_absolute_paths_on_different_disks(tmp_path):
    annotations = read_annotations(
        Source(path=str(write(tmp_path, {"m.csv": "image,label\n/data/1.jpg,a\n/mnt/2.jpg,b\n"}) / "m.csv"))
    )
    assert [(annotations.root / image).url for image in annotations.table["image"]] == [
        "/data/1.jpg",
        "/mnt/2.jpg",
    ]
