import numpy as np
import pandas as pd
import pytest

from search_spaces.related.embeddings import Embeddings
from search_spaces.related.finding import find_related
from search_spaces.related.groups import Groups, join, links_that_can_hold
from search_spaces.related.implied import ImageMetadata, shared_values
from search_spaces.related.named import names_a_unit, names_photographers


def groups_found(features, labels, rng, names=None, early_layers=()):
    names = names or [f"{number:032x}" for number in rng.integers(2**62, size=len(labels))]
    table = pd.DataFrame({"image": names, "label": labels.astype(str), "digest": names})
    empty = pd.Series("", table.index, dtype=str)
    metadata = ImageMetadata(pd.DataFrame(index=table.index), np.full(len(table), np.nan), empty)
    return find_related(
        table, Groups(empty), metadata, Embeddings.of_features(*np.float32([*early_layers, features]))
    )


def views(scenes, rng):
    return rng.normal(size=(scenes.max() + 1, 64))[scenes] + 0.3 * rng.normal(size=(len(scenes), 64))


@pytest.mark.parametrize("width", [8, 64, 512])
@pytest.mark.parametrize("size", [8, 30, 400])
def test_independent_features_are_not_clumped(width, size):
    rng = np.random.default_rng([width, size])
    labels = np.arange(10).repeat(size)
    features = (
        rng.normal(size=(10, width))[labels]
        + rng.normal(size=(len(labels), width)) / np.arange(1, width + 1) ** 0.5
    )
    assert groups_found(features, labels, rng).groupings == ()


@pytest.mark.parametrize(("clusters", "size"), [(3, 40), (10, 3), (200, 4), (700, 4)])
def test_clusters_of_any_size_are_kept_whole(clusters, size):
    rng = np.random.default_rng(clusters)
    scenes = np.arange(3 * clusters).repeat(size)
    names = groups_found(views(scenes, rng), scenes % 3, rng).names
    assert (names != "").all()
    assert (names.groupby(scenes).nunique() == 1).mean() > 0.99
    assert names.nunique() >= 5


def test_relatives_that_only_an_early_layer_shows_join_their_clumps():
    rng = np.random.default_rng(0)
    visits = np.arange(30).repeat(8)
    sides = np.arange(60).repeat(4)
    names = groups_found(views(sides, rng), visits % 3, rng, early_layers=[views(visits, rng)]).names
    assert (names.groupby(visits).nunique() == 1).all()
    assert names.nunique() >= 5


@pytest.mark.parametrize(("likeness", "are_joined"), [(0.2, False), (0.9, True)])
def test_clusters_of_two_classes_are_joined_only_if_they_are_one_scene(likeness, are_joined):
    rng = np.random.default_rng(0)
    shelves = np.arange(20).repeat(12)
    clusters = np.arange(40).repeat(6)
    shared, own = (rng.normal(size=(40, 1024))[numbers] for numbers in (shelves, clusters))
    names = groups_found(likeness**0.5 * shared + (1 - likeness) ** 0.5 * own, clusters % 2, rng).names
    assert names.nunique() == (20 if are_joined else 40)


def test_clusters_that_score_below_chance_give_way_to_chains():
    """Each person has nine slices, and is scanned by one of three machines that all the classes share."""
    rng = np.random.default_rng(0)
    people = np.arange(90).repeat(9)
    own = 0.7 * rng.normal(size=(90, 1, 256)) + rng.normal(size=(90, 9, 256)).cumsum(axis=1) / 4
    machines = 0.55 * rng.normal(size=(3, 256))[people // 3 % 3]
    found = groups_found(machines + own.reshape(-1, 256), people % 3, rng)
    assert [grouping.by for grouping in found.groupings] == ["chains of alike images"]
    assert (pd.Series(people).groupby(found.names).nunique() == 1).all()


def test_a_rare_class_of_one_scene_is_one_group():
    rng = np.random.default_rng(0)
    scenes = np.arange(41).repeat(5)
    names = groups_found(views(scenes, rng), scenes // 20, rng).names
    assert names[scenes == 40].nunique() == 1


def test_no_stretch_ends_within_a_clip_that_the_file_names_give():
    rng = np.random.default_rng(0)
    labels, clips, frames = np.indices((12, 8, 5)).reshape(3, -1)
    # Each frame is like the next, so the order explains more neighbours than the clips do.
    noise = rng.normal(size=(len(labels) + 1, 1024))
    names = [f"{label}/{clip}_{frame}.jpg" for label, clip, frame in zip(labels, clips, frames, strict=True)]
    groups = groups_found(noise[1:] + 0.2 * noise[:-1], labels, rng, names).names
    assert (groups != "").all()
    assert (groups.groupby([labels, clips]).nunique() == 1).all()


def test_a_part_of_a_name_that_repeats_the_label_groups_nothing():
    stems = [*(f"kind{number}" for number in range(5)), "Sour-Cream"] * 2
    images = [f"{stem}_{number}.jpg" for number, stem in enumerate(stems)]
    table = pd.DataFrame({"image": images, "label": (["apple"] * 5 + ["sour cream"]) * 2})
    metadata = ImageMetadata(table[[]], np.full(len(table), np.nan), pd.Series("", table.index))
    found = [values.tolist() for _, values in shared_values(table, metadata)]
    assert [*stems[:5], ""] * 2 in found
    assert not any("Sour-Cream" in values for values in found)


def test_joining_keeps_both_whole_and_the_first_names():
    own = pd.Series(["b", "b", "a", "", "", "", ""])
    others = pd.Series(["", "x", "x", "x", "y", "y", "z"])
    assert join(own, others).tolist() == ["a", "a", "a", "a", "y", "y", ""]


def test_a_chain_breaks_at_its_weakest_links():
    names = pd.Series([f"g{row // 2}" for row in range(40)])
    labels = pd.Series(["a", "b"] * 20)
    chain = np.array([[2 * group, 2 * group + 2] for group in range(7)])
    assert links_that_can_hold(names, labels, chain).tolist() == [True] * 3 + [False] + [True] * 3


@pytest.mark.parametrize(
    ("header", "is_unit"),
    [
        ("patient_id", True),
        ("PatientID", True),
        ("source video", True),
        ("wafer_no", True),
        ("patient_age", False),
        ("license_id", False),
        ("category_id", False),
        ("humid", False),
    ],
)
def test_which_headers_name_a_unit(header, is_unit):
    values = pd.Series(np.arange(100) // 5).astype(str)
    assert names_a_unit(header, values, pd.Series(["a", "b"] * 50)) == is_unit


def test_an_id_of_the_class_is_no_unit():
    labels = pd.Series(np.arange(100) // 5).astype(str)
    assert not names_a_unit("synset_id", "n" + labels, labels)


@pytest.mark.parametrize(
    "header", ["photographers.txt", "rights_holder", "recordedBy", "user_login", "Recordist"]
)
def test_each_reader_s_photographers_are_known_as_such(header):
    assert names_photographers(header)
