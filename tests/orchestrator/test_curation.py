"""The rules of `audit` and `select`, on made-up features and generated pictures."""

import io

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from sklearn.neighbors import NearestNeighbors

from benchmarks.photos import photo
from orchestrator.analysis.results.collecting import give_to_neediest
from orchestrator.curation.label_doubt import doubt_labels, twin_classes
from orchestrator.curation.pixel_match import match_pixels, small_grey
from orchestrator.curation.selection import choose_images, strange_clusters, summarise_scores
from search_spaces.related.embeddings import unit_rows
from search_spaces.related.neighbours import nearest_neighbours

COUNTS = np.geomspace(40, 2, 60).round().astype(int)


def features_of(targets, seed=0, noise=1.3):
    rng = np.random.default_rng(seed)
    means = rng.normal(size=(targets.max() + 1, 64))
    return unit_rows((means[targets] + noise * rng.normal(size=(len(targets), 64))).astype(np.float32))


@pytest.mark.parametrize("seed", range(3))
def test_wrong_labels_come_first_and_rare_classes_are_not_accused(seed):
    truth = np.repeat(np.arange(len(COUNTS)), COUNTS)
    rng = np.random.default_rng(seed)
    wrong = rng.choice(len(truth), 40, replace=False)
    given = truth.copy()
    given[wrong] = (truth[wrong] + rng.integers(1, len(COUNTS), 40)) % len(COUNTS)
    doubts, noise = doubt_labels(features_of(truth, seed, noise=1.0), given, scenes=np.arange(len(truth)))
    assert np.isin(np.argsort(-doubts.scores)[:40], wrong).sum() >= 36
    assert (doubts.rivals[wrong] == truth[wrong]).mean() > 0.9
    assert (noise.probabilities[(given == truth) & (COUNTS[truth] <= 4)] > 0.5).mean() <= 0.08
    assert noise.wrong == pytest.approx((given != truth).sum(), rel=1 / 3)


@pytest.mark.parametrize("spread", [1.0, 3.0])
def test_hard_images_are_not_taken_for_wrong_labels(spread):
    truth = np.arange(5).repeat(200)
    _, noise = doubt_labels(features_of(truth, noise=spread), truth, scenes=np.arange(len(truth)))
    assert noise.wrong <= 20


def test_copies_cannot_vouch_for_each_others_wrong_label():
    truth = np.repeat([0, 1, 2], [20, 20, 2])
    unit = features_of(truth, noise=0.7)[[*range(42), 0, 0, 0]]
    given = np.r_[2, truth[1:], 2, 2, 2]
    scenes = np.r_[np.arange(42), 0, 0, 0]
    assert doubt_labels(unit, given, scenes)[1].probabilities[[0, 42, 43, 44]].min() > 0.5
    assert doubt_labels(unit, given, np.arange(45))[1].probabilities[0] < 0.5


def test_one_class_under_two_names_is_found():
    truth = np.repeat(np.arange(6), 24)
    given = np.where(np.arange(len(truth)) < 9, 6, truth)
    doubts, _ = doubt_labels(features_of(truth), given, np.arange(len(truth)))
    assert twin_classes(doubts, given, np.array(list("abcdefg")))[["label", "other"]].to_numpy().tolist() == [
        ["a", "g"]
    ]


def test_neighbours_are_scikit_learns_and_the_index_finds_the_copies(monkeypatch):
    unit = features_of(np.arange(3000) % 50)
    unit[:100] = unit_rows(unit[100:200] + 0.02 * features_of(np.arange(100), seed=1))
    expected = NearestNeighbors(n_neighbors=3, metric="cosine").fit(unit).kneighbors()[1]
    assert (nearest_neighbours(unit, 3).rows == expected).mean() > 0.999
    monkeypatch.setattr(nearest_neighbours, "__defaults__", (1000,))
    assert nearest_neighbours(unit, 3).rows[:100, 0].tolist() == list(range(100, 200))


def saved_again(picture, quality):
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=quality)
    return Image.open(encoded)


def is_copy(first, second):
    return match_pixels(small_grey(first), small_grey(second)).is_copy


@pytest.mark.parametrize(
    "change",
    [
        lambda picture: saved_again(picture, 30),
        lambda picture: picture.resize((100, 100)),
        lambda picture: picture.crop((40, 10, 270, 200)),
        lambda picture: ImageOps.mirror(picture.crop((0, 50, 200, 240))).resize((100, 95)),
        lambda picture: ImageEnhance.Brightness(picture).enhance(1.3),
    ],
)
def test_pixels_tell_a_copy_from_another_image_of_its_class(change):
    original = photo(0, 0, (320, 240))
    assert is_copy(original, change(original))
    assert is_copy(change(original), original)
    assert not is_copy(original, change(photo(0, 1, (320, 240))))


def shirt(width, stripe):
    """Draw a product on a white background."""
    picture = Image.new("L", (128, 128), 255)
    draw = ImageDraw.Draw(picture)
    draw.rectangle((64 - width, 14, 64 + width, 116), fill=60)
    draw.rectangle((10, 14, 118, 46), fill=60)
    draw.rectangle((44, stripe, 84, stripe + 6), fill=130)
    return picture


def test_products_with_one_outline_are_no_copies():
    assert not is_copy(shirt(30, stripe=55), shirt(32, stripe=90))
    assert is_copy(shirt(30, stripe=55), saved_again(shirt(30, stripe=55), 40))


def test_frames_of_a_fixed_camera_are_no_copies():
    frames = [photo(0, 0, (320, 240)) for _ in range(2)]
    for frame, left in zip(frames, (40, 220), strict=True):
        ImageDraw.Draw(frame).ellipse((left, 130, left + 40, 155), fill=(40, 30, 20))
    assert not is_copy(*frames)
    assert not is_copy(Image.new("RGB", (64, 48)), Image.new("RGB", (64, 48)))


def choose(counts, accuracies, count, clusters=(), admit=lambda row: True):
    predicted = np.arange(300) % 3
    scores = np.eye(3)[predicted] * np.linspace(0.1, 9, 300)[:, None]
    classes = pd.DataFrame(
        {"label": list("abc"), "train_images": counts, "test_images": counts, "accuracy": accuracies}
    )
    return choose_images(summarise_scores(scores), classes, list(clusters), count, admit)


def test_rare_classes_and_unsure_images_go_first():
    picks = choose([50, 50, 2], [90, 90, 100], 10)
    assert [pick.row for pick in picks] == list(range(2, 30, 3))
    assert picks[0].reason.startswith("Probably c, which has 2 labelled images. The model hesitates")


def test_of_two_equally_common_classes_the_weak_one_gets_more():
    picks = choose([20, 20, 20], [100, 40, 100], 10)
    assert sum(pick.row % 3 == 1 for pick in picks) >= 6
    assert "recognised only 40% of the time" in picks[0].reason


def test_one_unknown_thing_gets_two_labels_and_repeats_get_none():
    picks = choose([5, 5, 5], [90] * 3, 40, clusters=[np.arange(100)], admit=lambda row: row % 2 == 0)
    rows = np.array([pick.row for pick in picks])
    assert (len(rows), (rows < 100).sum(), (rows % 2).sum()) == (40, 2, 0)


def test_strange_images_cluster_by_what_they_show():
    things = np.r_[np.repeat([0, 1], [30, 8]), 2:7]
    clusters = strange_clusters(features_of(things, noise=0.6), radius=0.55)
    assert [things[members].tolist() for members in clusters] == [[0] * 30, [1] * 8]


def test_the_next_images_go_to_the_rare_and_to_the_weak():
    have = np.array([9, 1, 3])
    assert give_to_neediest(have, np.ones(3), -0.5, 4).tolist() == [0, 3, 1]
    assert give_to_neediest(have, np.array([20, 1, 1]), -0.5, 4).tolist() == [3, 1, 0]
