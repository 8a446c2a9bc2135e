import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from search_spaces.config.settings import Dataset
from search_spaces.config.study import Split
from search_spaces.errors import BadInput
from search_spaces.shapes.subsets import draw_subset
from search_spaces.splits.extending import extend_split
from search_spaces.splits.index import SplitIndex
from search_spaces.splits.kept import Match, as_kept
from search_spaces.splits.parts import leaked_test_images
from search_spaces.splits.split import split_collection, split_manifest
from tests.support import table_of

GROUPS = st.dictionaries(st.sampled_from([*"pqrstuvwxyz", ""]), st.integers(1, 6), min_size=1)
TABLES = st.dictionaries(st.sampled_from("abcd"), GROUPS, min_size=1).map(table_of)
SPLITS = st.builds(
    Split,
    test=st.integers(1, 5),
    val=st.integers(0, 3),
    max_share=st.sampled_from([0.3, 0.5, 1.0]),
    seed=st.integers(0, 9),
    holdout=st.sampled_from(["smallest", "random"]),
    keep_unused=st.booleans(),
)


def extended(table, split, manifest):
    return extend_split(Match(table, as_kept(split_manifest(manifest))), split, trusts_groups=True)


def parts(table):
    return dict(zip(table["image"], table["split"], strict=True))


def sides(table, *keys):
    used = table[(table["split"] != "unused") & (table["group"] != "")]
    return used.groupby(list(keys))["split"].nunique()


@given(TABLES, SPLITS)
def test_no_group_is_on_two_sides_and_every_class_trains(table, split):
    result = split_collection(table, split)
    assert (sides(result, "label", "group") == 1).all()
    assert set(result.label[result.split == "train"]) == set(table["label"])
    assert leaked_test_images(result) == 0
    if not split.keep_unused:
        assert (result[result.split == "test"].groupby("label").size() <= split.test).all()


@given(TABLES, SPLITS)
def test_row_order_and_other_classes_do_not_matter(table, split):
    whole = parts(split_collection(table, split))
    assert parts(split_collection(table.sample(frac=1, random_state=0), split)) == whole
    alone = table[table["label"] == table["label"].iloc[0]]
    assert parts(split_collection(alone, split)).items() <= whole.items()


def test_a_hand_worked_class():
    # Half of six groups is three: the smallest. Largest first they go to test, to validation, then to test.
    table = table_of({"a": {"g1": 1, "g2": 3, "g3": 4, "g4": 5, "g5": 6, "g6": 7}})
    result = split_collection(table, Split(test=4, val=2))
    assert result.groupby(["group", "split"], observed=True).size().to_dict() == {
        ("g1", "test"): 1,
        ("g2", "val"): 2,
        ("g2", "unused"): 1,
        ("g3", "test"): 3,
        ("g3", "unused"): 1,
        ("g4", "train"): 5,
        ("g5", "train"): 6,
        ("g6", "train"): 7,
    }
    kept = split_collection(table, Split(test=4, val=2, keep_unused=True))
    assert kept["split"].value_counts().to_dict() == {"train": 18, "test": 5, "val": 3, "unused": 0}


def test_test_images_come_from_as_many_groups_as_possible():
    table = table_of({"a": {f"g{size}": size for size in range(1, 30)}})
    smallest, random = (
        split_collection(table, Split(test=6, val=2, holdout=how)) for how in ("smallest", "random")
    )
    assert smallest["group"][smallest["split"] == "test"].nunique() == 6
    assert (smallest["split"] == "train").sum() == sum(range(9, 30)) > (random["split"] == "train").sum()


def camera_traps(seed, scale=1.0, classes=60):
    rng = np.random.default_rng(seed)
    sizes = np.concatenate([np.geomspace(1500, 45, 40), np.geomspace(38, 2, classes - 40)])
    rows = []
    for label, size in enumerate(sizes):
        haunts = np.random.default_rng(label).permutation(35)[: int(np.clip(size**0.55, 1, 35))]
        rows += [
            (f"{seed}/{label}/{n}.jpg", f"s{label}", f"site{rng.choice(haunts)}")
            for n in range(int(size * scale))
        ]
    return pd.DataFrame(rows, columns=["image", "label", "group"]).assign(digest="0")


def test_camera_sites_stay_on_one_side_as_the_collection_grows():
    table = camera_traps(0)
    split = Split(scope="collection")
    assert (table.groupby("label").size() < 40).sum() == 20
    assert table["group"].nunique() == 35
    first = split_collection(table, split)
    assert (sides(first, "group") == 1).all()
    assert first["group"][first["split"] != "train"].nunique() <= 17
    index = SplitIndex(first, split)
    assert draw_subset(index, Dataset()).classes == 60
    assert (~index.classes["thin"]).sum() >= 20
    assert parts(split_collection(table.iloc[::-1], split)) == parts(first)

    grown = extended(pd.concat([table, camera_traps(1, 0.1)], ignore_index=True), split, first)
    assert (sides(grown, "group") == 1).all()
    assert parts(first).items() <= parts(grown).items()
    assert set(grown["image"][grown["split"] == "test"]) == set(first["image"][first["split"] == "test"])


def test_extend_splits_new_classes_and_keeps_held_out_groups_from_training():
    split = Split(test=2, val=1)
    old = {"a": {f"g{n}": n for n in range(1, 7)}}
    first = split_collection(table_of(old), split)
    grown = table_of({"a": {name: size + 1 for name, size in old["a"].items()} | {"new": 1}, "b": old["a"]})
    result = parts(extended(grown, split, first))
    assert parts(first).items() <= result.items()
    assert [result[f"a/{name}.jpg"] for name in ("g1/1", "g6/6", "new/0")] == ["unused", "train", "train"]
    assert parts(split_collection(table_of({"b": old["a"]}), split)).items() <= result.items()


def test_a_given_validation_part_becomes_the_test_split_and_validation_is_carved():
    table = table_of({"a": {"": 12}, "b": {"": 3}})
    table["split"] = ["train"] * 10 + ["Val"] * 2 + ["train", "valid", "valid"]
    result = split_collection(table, Split(source="given", val=3))
    counts = result.groupby(["label", "split"], observed=True).size().to_dict()
    assert counts == {
        ("a", "train"): 7,
        ("a", "val"): 3,
        ("a", "test"): 2,
        ("b", "train"): 1,
        ("b", "test"): 2,
    }
    assert "val" not in set(split_collection(table, Split(source="given", val=0))["split"])


def test_a_given_splits_leak_is_counted():
    table = table_of({"a": {"Ann": 2, "Bo": 1}, "b": {"Ann": 1, "Cy": 1}})
    table["split"] = ["train", "test", "test", "test", "train"]
    assert leaked_test_images(split_collection(table, Split(source="given", val=0))) == 1


@pytest.mark.parametrize(
    ("column", "message"),
    [(None, "no split of its own"), ("dev", "has the split 'dev'"), ("train", "needs a train part and")],
)
def test_a_given_split_must_be_one(column, message):
    table = table_of({"a": {"": 3}})
    with pytest.raises(BadInput, match=message):
        split_collection(table.assign(split=column) if column else table, Split(source="given"))


def test_large_sites_do_not_leave_the_test_split_to_one_of_them():
    table = table_of({label: {f"site{n}": 40 + n for n in range(35)} for label in "abc"})
    result = split_collection(table, Split(scope="collection"))
    assert result[result.split != "unused"].groupby("split", observed=True)["group"].nunique().to_dict() == {
        "train": 18,
        "val": 4,
        "test": 13,
    }
