"""`collection.corrections` and `collection.duplicates`."""

import shutil
import unicodedata

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from search_spaces.config.study import Source, Split
from search_spaces.errors import BadInput
from search_spaces.splits.split import split_collection
from storage.collection.duplicates import join_copies
from storage.collection.loading import load_collection
from storage.fs.paths import StoragePath
from tests.support import picture, table_of, write_images


@pytest.fixture
def photos(tmp_path):
    return write_images(tmp_path / "photos", [3, 3])


def corrected(photos, *texts, **keys):
    files = [photos.parent / f"corrections{number}.csv" for number in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_bytes(text.encode())
    return load_collection(
        Source(path=str(keys.pop("path", photos)), corrections=tuple(map(str, files)), **keys)
    )


def labels_of(collection):
    return dict(zip(collection.table["image"], collection.table["label"], strict=True))


def test_a_row_relabels_adds_or_drops_and_the_originals_stay(photos, tmp_path):
    before = {file: file.read_bytes() for file in photos.rglob("*.png")}
    picture(4, 0).save(tmp_path / "new.png")
    text = f"image,label,group\nc0/000.png,c1,\n{photos}/c0/001.png,,\n{tmp_path}/new.png,'=odd,ann\n"
    collection = corrected(photos, text)
    labels = labels_of(collection)
    assert labels["c0/000.png"] == "c1"
    assert labels["../new.png"] == "=odd"
    assert collection.table["group"].tolist().count("ann") == 1
    assert collection.excluded.to_numpy().tolist() == [["c0/001.png", "dropped by a correction"]]
    assert "1 relabelled, 1 added and 1 dropped" in " ".join(collection.notes)
    assert "no fair sample" in " ".join(collection.notes)
    assert before == {file: file.read_bytes() for file in photos.rglob("*.png")}


def test_a_later_file_overrules_an_earlier_one(photos):
    collection = corrected(
        photos, "image,label\nc0/000.png,\nc0/001.png,a\n", "image,label\nc0/000.png,b\nc0/001.png,c0\n"
    )
    assert (labels_of(collection)["c0/000.png"], labels_of(collection)["c0/001.png"]) == ("b", "c0")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffImage;Label\r\n c0\\000.png ; c1 \r\n;\r\n",
        "Checked in May\nlabel,note,image\nc1,sure,./c0/000.png\n",
        "image\tlabel\nPHOTOS/../link/c0/000.png\tc1\n",
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_gives_the_same(photos, tmp_path, text):
    (tmp_path / "link").symlink_to(photos)
    clean = labels_of(corrected(photos, "image,label\nc0/000.png,c1\n"))
    assert labels_of(corrected(photos, text.replace("PHOTOS", str(photos)))) == clean


def test_names_match_however_their_accents_are_composed(photos):
    folder = (photos / "c1").rename(photos / unicodedata.normalize("NFD", "grèbe"))
    labels = labels_of(corrected(photos, "image,label\ngrèbe/000.png,c0\nc0/000.png,grèbe\n"))
    assert labels[f"{folder.name}/000.png"] == "c0"
    assert len(set(labels.values())) == 2


def test_dropping_an_image_that_is_gone_changes_nothing(photos):
    assert len(corrected(photos, "image,label\nc0/gone.png,\n").table) == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,species\nc0/000.png,c1\n", "one column named label"),
        ("image,label\n,c1\n", "names no image"),
        ("", "one column"),
    ],
)
def test_a_file_that_is_no_corrections_is_refused(photos, text, message):
    with pytest.raises(BadInput, match=message):
        corrected(photos, text)


def test_a_correction_reaches_an_identical_file(photos):
    shutil.copy(photos / "c0/000.png", photos / "c0/again.png")
    assert labels_of(corrected(photos, "image,label\nc0/000.png,c1\n"))["c0/000.png"] == "c1"


def test_an_added_image_trains_in_a_given_split(photos, tmp_path):
    (photos / "m.csv").write_text("image,label,split\nc0/000.png,c0,train\nc1/000.png,c1,test\n")
    table = corrected(photos, "image,label\nc1/001.png,c1\n", path=photos / "m.csv").table
    assert table["split"].tolist() == ["train", "test", "train"]


@given(
    pairs=st.lists(st.tuples(st.integers(0, 35), st.integers(0, 35)), min_size=1, max_size=10),
    split=st.sampled_from([Split(test=2, val=1), Split(folds=3)]),
    scope=st.sampled_from(["class", "collection"]),
    has_groups=st.booleans(),
)
def test_copies_stay_on_one_side_and_so_do_groups(tmp_path_factory, pairs, split, scope, has_groups):
    table = table_of({label: dict.fromkeys("uvwxyz", 2) for label in "abc"})
    table = table if has_groups else table.assign(group="")
    file = tmp_path_factory.mktemp("copies") / "duplicates.csv"
    pd.DataFrame([table["image"][list(pair)].tolist() for pair in pairs], columns=["image", "other"]).to_csv(
        file
    )
    joined, notes = join_copies(table, table["image"][:0], StoragePath("/photos"), StoragePath(str(file)))
    sides = split_collection(joined, Split(**vars(split) | {"scope": scope}))[
        "fold" if split.folds else "split"
    ]
    assert all(note.startswith("Copies link some groups") for note in notes)
    for pair in pairs:
        assert len(set(sides[list(pair)]) - {"unused"}) <= 1
    for _, own in sides.groupby([table["label"], table["group"].replace("", None)]):
        assert len(set(own) - {"unused"}) <= 1


def test_a_training_copy_of_a_given_test_image_is_unused(photos):
    (photos / "m.csv").write_text(
        "image,label,split\nc0/000.png,c0,train\nc0/001.png,c0,train\nc0/002.png,c0,test\n"
    )
    (photos / "d.csv").write_text("image,other\nc0/000.png,c0/002.png\nc0/000.png,lost.png\n")
    collection = load_collection(Source(path=str(photos / "m.csv"), duplicates=str(photos / "d.csv")))
    assert split_collection(collection.table, Split(source="given", val=0))["split"].tolist() == [
        "unused",
        "train",
        "test",
    ]
    assert "'lost.png'" in collection.notes[0]


def test_a_note_says_when_copies_chain_groups_together(tmp_path):
    table = pd.DataFrame({"image": list("123456"), "group": list("abbcde")})
    (tmp_path / "pairs.csv").write_text("image,other\n1,2\n3,4\n")
    folder = StoragePath(str(tmp_path))
    joined, (note,) = join_copies(table, pd.Series([], dtype=str), folder, folder / "pairs.csv")
    assert list(joined["group"]) == list("aaaade")
    assert "5 groups count as 3. The largest has 4 of the 6 images" in note
