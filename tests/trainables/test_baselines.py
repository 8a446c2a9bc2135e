"""Each built-in method against a few lines of plain PyTorch, written from its paper."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision import transforms

from search_spaces.config.settings import Dataset
from search_spaces.config.training import Augment, ClassifierStage, Mix, Training
from tests.support import CPU, trial
from tests.two_processes import run_on_two, run_until
from trainables.backbones.model_files import SavedModel
from trainables.data.augment import ColourTransform, random_crop, random_jitter
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.finetune.validation import open_images
from trainables.inference.forward import score_crops
from trainables.recipes.cosine import Cosine
from trainables.recipes.losses import built_in_loss
from trainables.recipes.mixing import MIXES, numpy_generator
from trainables.trial import run_trial

COUNTS = np.array([500, 100, 20, 5])
SKEWED = Dataset(shape="head_tail", classes=4, head_classes=2, head_images=12, tail_images=2)
TARGETS = torch.tensor([0, 0, 3, 1, 0, 2, 1, 0])
IMAGES = torch.randn(8, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def made_up_scores(spread=3):
    return (spread * torch.randn(8, 4, generator=torch.Generator().manual_seed(1))).requires_grad_()


def loss_of(scores, targets=TARGETS, epoch=1, **training):
    return built_in_loss(COUNTS, Training(**training), 30).loss(scores, targets, None, epoch).mean()


def assert_same_loss_and_gradient(ours, theirs, scores):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, scores, retain_graph=True) for loss in (ours, theirs))
    )


@pytest.mark.parametrize("gamma", [0.5, 2.0])
def test_focal(gamma):
    scores = made_up_scores()
    p = scores.softmax(dim=1)[range(8), TARGETS]
    theirs = (-((1 - p) ** gamma) * p.log()).mean()
    assert_same_loss_and_gradient(loss_of(scores, loss="focal", focal_gamma=gamma), theirs, scores)


@pytest.mark.parametrize("spread", [1, 30])
def test_ldam_with_deferred_reweighting(spread):
    scores = made_up_scores(spread)
    margins = torch.tensor(0.5 * COUNTS**-0.25 / 5**-0.25).float()
    lowered = scores - 30 * margins * functional.one_hot(TARGETS, 4)
    weights = torch.tensor((1 - 0.9999) / (1 - 0.9999**COUNTS)).float()
    for epoch, weight in ((160, None), (161, weights)):
        ours = loss_of(scores, epoch=epoch, loss="ldam", reweight_from=161)
        assert_same_loss_and_gradient(ours, functional.cross_entropy(lowered, TARGETS, weight), scores)


def test_the_cosine_classifier():
    classifier = Cosine().classifier(5, 4)
    features = torch.randn(8, 5)
    cosines = functional.cosine_similarity(features[:, None], classifier.weight[None], dim=2)
    torch.testing.assert_close(classifier(features), 30 * cosines)


@pytest.mark.parametrize("loss", ["cross_entropy", "logit_adjusted", "class_balanced", "focal", "ldam"])
def test_the_loss_of_a_mixed_target_is_the_mixture_of_the_two_losses(loss):
    scores = made_up_scores()
    others = TARGETS.roll(1)
    soft = 0.3 * functional.one_hot(TARGETS, 4) + 0.7 * functional.one_hot(others, 4)
    options = {"loss": loss, "label_smoothing": 0.1}
    theirs = 0.3 * loss_of(scores, **options) + 0.7 * loss_of(scores, others, **options)
    assert_same_loss_and_gradient(loss_of(scores, soft, **options), theirs, scores)


def mixed(kind, seed, images=IMAGES, targets=TARGETS, epoch=5):
    """Return the mixed images and targets, and a generator that gives the numbers that the mixing drew."""
    part = MIXES[kind](COUNTS, Training(mix=Mix(kind=kind, alpha=0.8), max_epochs=20))
    generators = [torch.Generator().manual_seed(seed) for _ in range(2)]
    return *part.batch(images, targets, epoch, generators[0]), numpy_generator(generators[1])


def two_hot(share, first, second):
    return share * functional.one_hot(first, 4) + (1 - share) * functional.one_hot(second, 4)


def cutmix(images, others, rng):
    share = rng.beta(0.8, 0.8)
    side = int(16 * math.sqrt(1 - share))
    (top, bottom), (left, right) = [
        np.clip([at - side // 2, at + side // 2], 0, 16) for at in rng.integers(16, size=2)
    ]
    images = images.clone()
    images[:, :, top:bottom, left:right] = others[:, :, top:bottom, left:right]
    return images, float(1 - (bottom - top) * (right - left) / 16**2)


@pytest.mark.parametrize("seed", range(6))
def test_mixup_cutmix_and_remix(seed):
    others, other_targets = IMAGES.roll(1, 0), TARGETS.roll(1)
    images, targets, rng = mixed("mixup", seed)
    share = rng.beta(0.8, 0.8)
    torch.testing.assert_close(images, share * IMAGES + (1 - share) * others)
    torch.testing.assert_close(targets, two_hot(share, TARGETS, other_targets))

    remixed, targets, _ = mixed("remix", seed)
    ratios = COUNTS[TARGETS] / COUNTS[other_targets]
    shares = [0 if n >= 3 and share < 0.5 else 1 if n <= 1 / 3 and 1 - share < 0.5 else share for n in ratios]
    torch.testing.assert_close(remixed, images)
    torch.testing.assert_close(
        targets, two_hot(torch.tensor(shares).float()[:, None], TARGETS, other_targets)
    )

    images, targets, rng = mixed("cutmix", seed)
    pasted, share = cutmix(IMAGES, others, rng)
    torch.testing.assert_close(images, pasted)
    torch.testing.assert_close(targets, two_hot(share, TARGETS, other_targets))


def test_cmo_pastes_half_of_the_time_and_never_in_the_first_or_last_three_epochs():
    pastes = 0
    for seed, epoch in itertools.product(range(20), (3, 4, 17, 18)):
        images, targets, rng = mixed("cmo", seed, epoch=epoch)
        expected = IMAGES[:4], TARGETS[:4]
        if epoch in (4, 17) and rng.random() < 0.5:
            pasted, share = cutmix(IMAGES[:4], IMAGES[4:], rng)
            expected = pasted, two_hot(share, TARGETS[:4], TARGETS[4:])
            pastes += 1
        torch.testing.assert_close((images, targets), expected)
    assert 12 <= pastes <= 28


def test_cmo_takes_its_backgrounds_as_they_come_and_its_patches_from_all_classes_equally(tmp_path, images):
    folder = trial(tmp_path, images, dataset=SKEWED, mix=Mix(kind="cmo"), max_epochs=20)
    halves = [batch.targets.chunk(2) for batch in TrainingLoop(TrialData(folder), CPU).micro_batches(1)]
    backgrounds, patches = (torch.cat(half).bincount() / 560 for half in zip(*halves, strict=True))
    assert backgrounds.tolist() == pytest.approx([12 / 28, 12 / 28, 2 / 28, 2 / 28])
    assert patches.tolist() == pytest.approx([0.25] * 4, abs=0.05)


@pytest.mark.parametrize(
    ("policy", "theirs"),
    [("randaugment", transforms.RandAugment), ("trivial", transforms.TrivialAugmentWide)],
)
def test_a_policy_is_torchvisions_on_the_crop(tmp_path, images, policy, theirs):
    augment = Augment(policy=policy)
    loop = TrainingLoop(TrialData(trial(tmp_path, images, augment=augment)), CPU)
    batch = next(loop.micro_batches(1))
    changed = 0
    for position, row in enumerate(batch.order.rows):
        rng = random.Random(f"0 1 {position}")
        crop = random_crop(loop.dataset.images[row], 32, augment, rng)
        random_jitter(augment, rng)
        torch.manual_seed(rng.getrandbits(32))
        expected = np.asarray(theirs(interpolation=transforms.InterpolationMode.BILINEAR)(crop))
        assert np.array_equal(batch.pixels[position], expected)
        changed += not np.array_equal(crop, expected)
    assert changed >= 4


@pytest.mark.parametrize("kind", ["crt", "lws", "mislas"])
def test_a_classifier_stage(tmp_path, images, kind):
    options = {"dataset": SKEWED, "optimizer": "sgd", "weight_decay": 0.0, "max_epochs": 2, "batch_size": 14}
    first = trial(tmp_path, images, **options)
    both = trial(tmp_path, images, classifier_stage=ClassifierStage(kind=kind, epochs=2, lr=0.3), **options)
    run_trial(first, CPU)
    run_trial(both, CPU)
    balanced = trial(tmp_path, images, sampling="uniform", **options | {"max_epochs": 4})
    batches = TrainingLoop(TrialData(balanced), CPU).micro_batches(first_epoch=3)

    network = SavedModel(first.model).loaded.network.train()
    colour = ColourTransform(first.spec().model.mean, first.spec().model.std)
    scales = torch.ones(4, requires_grad=True)
    smoothing = torch.tensor([0.4, 0.4, 0.1, 0.1]) * (kind == "mislas")
    if kind == "crt":
        torch.manual_seed(0)
        network.fc.reset_parameters()
    shares = {"crt": (1, 0), "lws": (0, 1), "mislas": (0.2, 1)}[kind]
    optimizer = torch.optim.SGD([{"params": network.fc.parameters()}, {"params": [scales]}], momentum=0.9)
    for step, batch in enumerate(batches):
        for group, share in zip(optimizer.param_groups, shares, strict=True):
            group["lr"] = share * 0.3 * (1 + math.cos(math.pi * step / 4)) / 2
        losses = -(network(colour(batch.pixels, batch.jitter)) * scales).log_softmax(dim=1)
        share = smoothing[batch.targets]
        optimizer.zero_grad()
        ((1 - share) * losses[range(14), batch.targets] + share * losses.mean(dim=1)).mean().backward()
        optimizer.step()
    expected = network.state_dict() | {
        "fc.weight": network.fc.weight * scales[:, None],
        "fc.bias": network.fc.bias * scales,
    }
    torch.testing.assert_close(
        dict(SavedModel(both.model).loaded.network.state_dict()), expected, atol=1e-4, rtol=1e-3
    )
    assert (both.result().epochs, both.result().best_epoch) == (4, 4)


COMBINED = {
    "ldam": {
        "loss": "ldam",
        "classifier": "cosine",
        "reweight_from": 3,
        "mix": Mix(kind="remix"),
        "ema": 0.8,
    },
    "cmo": {"mix": Mix(kind="cmo"), "augment": Augment(policy="trivial", turns=True), "max_epochs": 8},
    "mislas": {"mix": Mix(), "classifier_stage": ClassifierStage(kind="mislas", epochs=2), "max_epochs": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMBINED)
def test_one_worker_two_workers_and_a_resumed_run_agree(tmp_path, images, name):
    options = {"dataset": SKEWED, "optimizer": "sgd", "lr": 0.002, "batch_size": 16, "piece_size": 8}
    options |= {"max_epochs": 4, "select": "last"} | COMBINED[name]
    alone, resumed, shared = (trial(tmp_path / place, images, **options) for place in "abc")
    run_trial(alone, CPU)
    for last_epoch in (1, 2, 3, None):
        run_until(resumed, CPU, last_epoch)
    run_on_two(shared, tmp_path, last_epochs=(3, None))
    assert resumed.history() == alone.history()
    assert np.array_equal(resumed.scores()["test"], alone.scores()["test"])
    np.testing.assert_allclose(shared.scores()["test"], alone.scores()["test"], atol=0.01)
    loop = TrainingLoop(TrialData(alone), CPU)
    saved = SavedModel(alone.model).loaded.network
    np.testing.assert_allclose(
        score_crops(saved, loop.spec, open_images(loop.data, "test"), 4, CPU),
        alone.scores()["test"],
        atol=1e-4,
    )
