"""Folds by group."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from search_spaces.config.study import Split
from search_spaces.splits.folds import deal_folds
from search_spaces.splits.index import SplitIndex
from search_spaces.splits.parts import class_and_group_keys, group_keys
from search_spaces.splits.split import split_collection
from tests.support import table_of

COLLECTIONS = st.dictionaries(
    st.sampled_from("abcde"),
    st.dictionaries(
        st.sampled_from(["", "Ann", "ann", "p1", "p2", "p3", "p4", "p5"]), st.integers(1, 6), min_size=1
    ),
    min_size=2,
)
SPLITS = st.builds(
    Split, folds=st.integers(2, 5), scope=st.sampled_from(["class", "collection"]), seed=st.integers(0, 3)
)


def index_of(table, split):
    return SplitIndex(split_collection(table, split), split)


@given(COLLECTIONS, SPLITS, st.booleans())
def test_each_image_is_tested_once_by_a_model_that_saw_nothing_of_its_group(
    collection, split, with_validation
):
    table = table_of(collection)
    index = index_of(table, split)
    keys = group_keys(table) if split.scope == "collection" else class_and_group_keys(table)
    times_tested = np.zeros(len(table), int)
    for fold in index.folds:
        parts = index.in_fold(fold, with_validation).table["split"]
        times_tested += parts == "test"
        assert not set(keys[parts == "test"]) & set(keys[parts.isin(["train", "val"]) & index.is_tested])
        assert set(table["label"]) == set(table["label"][parts == "train"])
    assert (times_tested == index.is_tested).all()
    assert (index.in_fold(None, with_validation=False).table["split"] == "train").all()


@given(COLLECTIONS, st.integers(2, 5))
def test_within_classes_only_a_class_of_one_group_goes_untested(collection, folds):
    table = table_of(collection)
    groups_of_class = group_keys(table).groupby(table["label"]).transform("nunique")
    assert (index_of(table, Split(folds=folds)).is_tested == (groups_of_class > 1)).all()


@given(COLLECTIONS, SPLITS)
def test_row_order_changes_nothing(collection, split):
    table = table_of(collection)
    assert (deal_folds(table, split) == deal_folds(table[::-1].reset_index(drop=True), split)[::-1]).all()


@pytest.mark.parametrize("scope", ["class", "collection"])
def test_groups_are_dealt_as_evenly_as_their_sizes_allow(scope):
    table = table_of({"a": {"p": 6, "q": 4, "r": 3, "s": 3, "t": 2}, "b": {"": 9}})
    sizes = (
        table.assign(fold=deal_folds(table, Split(folds=3, scope=scope))).groupby(["label", "fold"]).size()
    )
    assert sizes["a"].tolist() == [6, 6, 6]
    assert sizes["b"].tolist() == [3, 3, 3]
