import pytest
from hypothesis import given
from hypothesis import strategies as st

from search_spaces.config.settings import Dataset
from search_spaces.config.study import Split
from search_spaces.errors import InsufficientData
from search_spaces.shapes.counts import class_counts
from search_spaces.shapes.subsets import draw_subset, list_subset_images
from search_spaces.splits.index import SplitIndex
from search_spaces.splits.split import split_collection
from tests.support import table_of

SPLIT = Split(test=3, val=2)
SIZES = {"b": 40, "a": 40, "c": 30, "d": 25, "e": 15, "thin": 4, "lone": 1}
INDEX = SplitIndex(
    split_collection(table_of({label: {"": size} for label, size in SIZES.items()}), SPLIT), SPLIT
)


def drawn(seed=0, **dataset):
    return list_subset_images(INDEX, draw_subset(INDEX, Dataset(**dataset)), seed)


def rows(images):
    return set(zip(images["image"], images["split"], strict=True))


@pytest.mark.parametrize(
    ("head", "top", "tail_classes", "images"),
    [
        (10, 1000, 82, 10_853),
        (10, 10_000, 343, 116_764),
        (100, 1000, 478, 49_896),
        (100, 10_000, 2115, 550_692),
    ],
)
def test_the_power_law_gives_the_papers_datasets(head, top, tail_classes, images):
    counts = class_counts(Dataset(shape="power_law", head_classes=head, top_images=top))
    assert (len(counts) - head, sum(counts)) == (tail_classes, images)


def test_classes_rank_by_training_images_then_name():
    assert draw_subset(INDEX, Dataset(shape="uniform", classes=3, images=1)).labels == ("a", "b", "c")


@given(st.integers(0, 99), st.integers(2, 5), st.integers(1, 10), st.integers(0, 3), st.integers(0, 9))
def test_smaller_datasets_lie_inside_larger_ones(seed, classes, images, more_classes, more_images):
    small = drawn(seed, shape="uniform", classes=classes, images=images)
    sizes = {
        "classes": min(5, classes + more_classes),
        "head_images": images + more_images,
        "tail_images": images,
    }
    large = drawn(seed, shape="head_tail", head_classes=2, **sizes)
    assert rows(small) <= rows(large) <= rows(drawn(seed, shape="all"))


def test_the_seed_changes_training_images_only():
    first, second = (drawn(seed, shape="uniform", classes=3, images=5) for seed in (0, 1))
    assert rows(first[first["split"] != "train"]) == rows(second[second["split"] != "train"])
    assert rows(first) != rows(second)


def test_only_shape_all_keeps_thin_classes():
    assert draw_subset(INDEX, Dataset(max_images=20)).counts == (20, 20, 20, 20, 10, 2, 1)
    with pytest.raises(InsufficientData, match="needs 6 classes, and the collection has 5"):
        draw_subset(INDEX, Dataset(shape="uniform", classes=6, images=1))


def test_only_an_exponential_shape_ranks_by_name():
    sizes = {"a": 20, "b": 40, "c": 30}
    table = table_of({label: {"": size} for label, size in sizes.items()})
    index = SplitIndex(split_collection(table, SPLIT), SPLIT)
    law = {"shape": "exponential", "top_images": 8, "ratio": 4}
    assert draw_subset(index, Dataset(**law)).labels == ("b", "c", "a")
    assert draw_subset(index, Dataset(**law, rank_by="name")).labels == ("a", "b", "c")
    assert draw_subset(index, Dataset(rank_by="name")).labels == ("b", "c", "a")


def test_a_short_cell_names_what_is_lacking():
    with pytest.raises(InsufficientData, match="e has 10 and needs 11"):
        draw_subset(INDEX, Dataset(shape="uniform", classes=5, images=11))


def test_parts_keep_their_classes_in_all_splits():
    sizes = {"shape": "head_tail", "classes": 5, "head_classes": 2, "head_images": 9, "tail_images": 2}
    head, tail = (drawn(**sizes, train_on=part) for part in ("head", "tail"))
    assert set(head["label"]) == {"a", "b"}
    assert rows(head) | rows(tail) == rows(drawn(**sizes))
    validated = drawn(**sizes, validate_on="head")
    assert set(validated["label"][validated["split"] == "val"]) == {"a", "b"}
