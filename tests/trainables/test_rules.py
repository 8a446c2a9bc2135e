"""The small rules of training and scoring, against hand-worked values."""

import math
import random

import numpy as np
import pytest
import torch

from search_spaces.config.training import Augment, Schedule, Training
from storage.workspace.records import HistoryRow
from trainables import metrics
from trainables.data.augment import ColourTransform, crop_box
from trainables.data.order import epoch_batches
from trainables.early_stopping import select_step, should_stop
from trainables.finetune.optimizer import learning_rate
from trainables.linear.svm import squared_hinge
from trainables.metrics import class_accuracies, predict_isolated
from trainables.recipes.losses import ClassSampling, built_in_loss, class_balanced_weights


def history(losses, accuracies=None):
    return [
        HistoryRow(val_loss=loss, val_accuracy=accuracy)
        for loss, accuracy in zip(losses, accuracies or losses, strict=True)
    ]


@pytest.mark.parametrize(
    ("losses", "stops"),
    [
        ([3, 2, 2.5], False),
        ([3, 2, 2.5, 2.1], True),
        ([3, 2, 2.5, 1.9, 2], False),
        ([2, 2, 2, 2], False),
        ([1, 5, 4], True),
    ],
)
def test_stopping_needs_patience_steps_above_the_lowest_loss(losses, stops):
    assert should_stop(history(losses), 2) == stops
    assert not should_stop(history(losses), None)


def test_selection_is_by_accuracy_then_loss_and_skips_divergence():
    steps = history([0.5, 0.9, 0.7, 0.8, math.nan], [60, 80, 80, 80, math.nan])
    assert (select_step(steps), select_step(steps, "last5"), select_step(steps[4:])) == (2, 3, None)


def test_the_staircase():
    training = Training(schedule=Schedule(factor=0.94))
    assert [learning_rate(training, step, 10) for step in (0, 39, 40, 80)] == pytest.approx(
        [0.0045, 0.0045, 0.00423, 0.0039762]
    )


@pytest.mark.parametrize(
    ("warmup", "expected"),
    [
        ("gradual", [0.1, 0.1062, 1.65, 3.1938, 3.2]),
        ("constant", [0.1, 0.1, 0.1, 0.1, 3.2]),
        ("none", [3.2] * 5),
    ],
)
def test_goyals_rates(warmup, expected):
    training = Training(
        lr=0.1,
        batch_size=8192,
        reference_batch=256,
        warmup=warmup,
        schedule=Schedule(kind="step", factor=0.1),
    )
    steps = [0, 1, 250, 499, 500, 2999, 3000, 6000, 8000]
    assert [learning_rate(training, step, 100) for step in steps] == pytest.approx(
        [*expected, 3.2, 0.32, 0.032, 0.0032]
    )


def test_cosine_falls_from_the_end_of_the_warm_up():
    training = Training(
        lr=1,
        batch_size=64,
        reference_batch=32,
        warmup="gradual",
        warmup_epochs=2,
        max_epochs=10,
        schedule=Schedule(kind="cosine"),
    )
    assert [learning_rate(training, step, 10) for step in (10, 20, 60, 80)] == pytest.approx(
        [1.5, 2, 1, 1 - 0.5**0.5]
    )


@pytest.mark.parametrize(
    ("images", "expected"),
    [(16, [[4, 4], [4, 4]]), (13, [[4, 4], [5]]), (17, [[4, 4], [4, 5]]), (18, [[4, 4], [4, 4], [2]])],
)
def test_a_remainder_of_one_joins_the_piece_before(images, expected):
    cut = epoch_batches(images, 8, 4)
    assert [[len(micro_batch) for micro_batch in batch] for batch in cut] == expected
    assert [position for batch in cut for micro_batch in batch for position in micro_batch] == list(
        range(images)
    )


@pytest.mark.parametrize(("sampling", "share"), [("natural", 0.1), ("sqrt", 0.25), ("uniform", 0.5)])
def test_sampling_gives_the_rare_class_its_share(sampling, share):
    targets = np.array([1] * 9000 + [0] * 1000)
    order = ClassSampling(sampling, 0).sample(torch.tensor(targets), 1, None)
    assert len(order) == 10_000
    assert (targets[order] == 0).mean() == pytest.approx(share, abs=0.015)
    assert (len(set(order)) == 10_000) == (sampling == "natural")
    assert not np.array_equal(order, ClassSampling(sampling, 0).sample(torch.tensor(targets), 2, None))


def test_crops_keep_to_their_ranges():
    boxes = np.array([crop_box(400, 300, Augment(), random.Random(seed)) for seed in range(500)])
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    assert boxes.min() >= 0
    assert (boxes[:, 2:] <= (400, 300)).all()
    assert 0.098 <= (width * height).min() / 120_000 < 0.12
    assert 0.69 < (width / height).min() < (width / height).max() < 1.345


def test_colour():
    red = torch.tensor([[[[200, 0, 0]]]], dtype=torch.uint8)
    colour = ColourTransform((0.5,) * 3, (0.5,) * 3)
    assert colour(red).flatten().tolist() == pytest.approx([200 / 127.5 - 1, -1, -1])
    assert colour(red, torch.tensor([[0.1, 0.0]])).flatten().tolist() == pytest.approx(
        [(59.8 + 25.5) / 127.5 - 1] * 3, abs=1e-5
    )


def test_losses():
    counts = np.array([9, 1])

    def of_rare_image(**training):
        loss = built_in_loss(counts, Training(**training), 30)
        return loss.loss(torch.zeros(1, 2), torch.tensor([1]), None, 1).item()

    assert of_rare_image() == pytest.approx(math.log(2))
    assert of_rare_image(loss="logit_adjusted") == pytest.approx(math.log(10))
    assert of_rare_image(loss="logit_adjusted", sampling="uniform") == pytest.approx(math.log(2))
    # Effective numbers 8.9964 and 1: weights 0.11116 and 1, scaled to sum to 2.
    assert class_balanced_weights(counts) == pytest.approx([0.20007, 1.79993], abs=1e-5)
    assert of_rare_image(loss="class_balanced") == pytest.approx(1.79993 * math.log(2), abs=1e-4)


def test_isolated_accuracy_rules_out_the_other_part():
    scores = np.array([[1, 9, 2, 0], [0, 9, 1, 5], [3, 0, 9, 2], [9, 2, 0, 1]])
    targets = np.array([2, 3, 0, 1])
    is_head = np.array([False, True, False, True])
    assert predict_isolated(scores, targets, is_head).tolist() == [2, 1, 2, 1]
    assert metrics.accuracy(scores, targets) == 0


def test_a_class_without_test_images_has_no_accuracy():
    scores = np.eye(3)[[0, 0, 1, 2]]
    targets = np.array([0, 0, 0, 2])
    assert np.isnan(class_accuracies(scores.argmax(axis=1), targets, 3)[1])
    assert metrics.accuracy(scores, targets) == 75
    assert metrics.class_accuracy(scores, targets) == pytest.approx(250 / 3)


def test_the_svms_validation_loss():
    assert squared_hinge(np.array([[0.5, -2.0], [0.0, 3.0]]), np.array([0, 1])) == (0.25 + 1) / 2
