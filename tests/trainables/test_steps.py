"""How the classifier starts, what a step does, which weights are kept, and what the crops are."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from search_spaces.config.settings import Model
from search_spaces.config.training import Augment
from storage.runtime import decode
from tests.support import CPU, TINY, picture, trial
from trainables.backbones.model_files import SavedModel
from trainables.data.augment import ColourTransform, random_crop, resized_crop
from trainables.data.micro_batches import DecodedImages
from trainables.data.trial_data import TrialData
from trainables.finetune.loop import TrainingLoop
from trainables.finetune.validation import open_images
from trainables.inference.forward import score_crops
from trainables.metrics import accuracy
from trainables.trial import run_trial


@pytest.fixture
def trained(tmp_path, images):
    """A tiny network whose weights and statistics have been trained."""
    folder = trial(tmp_path / "earlier", images, max_epochs=2, select="last")
    run_trial(folder, CPU)
    return replace(TINY, weights=f"{folder.model}/model.safetensors")


def loop_of(*arguments, **options):
    return TrainingLoop(TrialData(trial(*arguments, **options)), CPU)


def all_parameters(network):
    return torch.cat([parameter.detach().flatten() for parameter in network.parameters()])


def running_means(network):
    return torch.cat([value for key, value in network.state_dict().items() if key.endswith("running_mean")])


def test_a_classifier_can_start_at_zero(tmp_path, images):
    assert not all_parameters(loop_of(tmp_path, images, init="zero").network.get_classifier()).any()


def test_a_probe_start_classifies_before_any_update(tmp_path, images, trained):
    loop = loop_of(tmp_path, images, model=trained, init="probe", seed=1)
    scores = score_crops(loop.network, loop.spec, open_images(loop.data, "test"), 3, CPU)
    assert accuracy(scores, loop.data.targets["test"]) > 70


def test_a_clipped_step_is_as_long_as_the_rate_times_the_limit(tmp_path, images):
    loop = loop_of(tmp_path, images, optimizer="sgd", weight_decay=0.0, clip_norm=0.01, piece_size=4)
    before = all_parameters(loop.network)
    loop.stepper.update(loop.micro_batches(1), lr=2.0)
    assert (all_parameters(loop.network) - before).norm().item() == pytest.approx(0.02, rel=1e-3)


def test_frozen_batch_norm_keeps_its_statistics_and_trains_its_scale(tmp_path, images, trained):
    loop = loop_of(tmp_path, images, model=trained, batch_norm="frozen")
    means = running_means(loop.network)
    scale = loop.network.bn1.weight.clone()
    loop.train_epoch(1, loop.micro_batches(1))
    assert torch.equal(running_means(loop.network), means)
    assert not torch.equal(loop.network.bn1.weight, scale)


def test_batch_norm_that_has_seen_nothing_is_not_frozen(tmp_path, images):
    loop = loop_of(tmp_path, images, batch_norm="frozen")
    loop.train_epoch(1, loop.micro_batches(1))
    assert running_means(loop.network).any()


def test_recomputed_statistics_are_those_of_the_epochs_crops_at_its_last_weights(tmp_path, images):
    folder = trial(tmp_path, images, batch_norm="recomputed", max_epochs=1)
    whole_micro_batches = list(itertools.islice(TrainingLoop(TrialData(folder), CPU).micro_batches(1), 2))
    run_trial(folder, CPU)
    network = SavedModel(folder.model).loaded.network
    colour = ColourTransform(folder.spec().model.mean, folder.spec().model.std)
    inputs = torch.cat([colour(batch.pixels, batch.jitter) for batch in whole_micro_batches])
    convolution, norm, *_ = network.conv1
    torch.testing.assert_close(
        norm.running_mean, convolution(inputs).mean(dim=(0, 2, 3)), atol=1e-5, rtol=1e-4
    )


def test_patience_waits_for_the_fewest_updates(tmp_path, images):
    epochs = []
    for min_updates in (0, 60):
        folder = trial(tmp_path, images, max_epochs=40, patience=1, min_updates=min_updates)
        run_trial(folder, CPU)
        epochs.append(folder.result().epochs)
    assert epochs[0] < 20 <= epochs[1] < 40  # an epoch has three updates


def test_each_block_has_a_share_of_the_next_ones_rate_and_the_classifier_has_its_own(
    tmp_path, images, backbones
):
    model = Model(name=str(backbones / "dinov2"))
    options = {"optimizer": "sgd", "lr": 0.1, "classifier_lr": 0.7, "layer_decay": 0.5, "weight_decay": 0.0}
    loop = loop_of(tmp_path, images, model=model, **options)
    loop.stepper.update(loop.micro_batches(1), lr=0.2)
    rate_of = {each: group["lr"] for group in loop.stepper.optimizer.param_groups for each in group["params"]}
    dinov2 = loop.network.encoder.model
    first, second = dinov2.encoder.layer
    layers = [dinov2.embeddings.patch_embeddings, first, second, dinov2.layernorm, loop.network.classifier]
    rates = [rate for layer in layers for rate in {rate_of[each] for each in layer.parameters()}]
    assert rates == pytest.approx([0.025, 0.05, 0.1, 0.2, 1.4])


def test_the_weights_that_are_kept_are_the_moving_average_and_training_goes_on_from_its_own(tmp_path, images):
    options = {"max_epochs": 2, "select": "last"}
    plain = loop_of(tmp_path / "plain", images, **options)
    average = all_parameters(plain.network)
    micro_batches = plain.micro_batches(1)
    for update in range(1, 7):
        plain.stepper.update(micro_batches, lr=0.01)
        decay = min(0.3, (1 + update) / (10 + update))
        average = decay * average + (1 - decay) * all_parameters(plain.network)
    folder = trial(tmp_path, images, ema=0.3, **options)
    run_trial(folder, CPU)
    torch.testing.assert_close(all_parameters(SavedModel(folder.model).loaded.network), average)


def test_turns_give_all_eight_orientations():
    pixels = np.arange(4 * 4 * 3, dtype=np.uint8).reshape(4, 4, 3)
    crops = [
        random_crop(Image.fromarray(pixels), 4, Augment(whole=True, turns=True), random.Random(seed))
        for seed in range(80)
    ]
    wanted = [np.rot90(side, turns) for side in (pixels, pixels[:, ::-1]) for turns in range(4)]
    assert {crop.tobytes() for crop in crops} == {each.tobytes() for each in wanted}


@pytest.mark.parametrize("size", [16, 80])
def test_both_resizers_give_the_same_crop_of_whole_pixels(size):
    image = picture(0, 0, (90, 50))
    with_pillow, with_torch = (
        np.asarray(resized_crop(image, (10, 5, 70, 45), size, resizer), int)
        for resizer in ("pillow", "torch")
    )
    assert (
        np.abs(with_pillow - with_torch)[1:-1, 1:-1].max() <= 1
    )  # at the edge, Pillow looks outside the box


@pytest.mark.parametrize("shape", [(1, 1), (1, 200), (3, 2)])
def test_a_crop_of_a_sliver_keeps_at_least_one_pixel(shape):
    sliver = Image.new("RGB", shape, (7, 7, 7))
    crops = [random_crop(sliver, 8, Augment(resizer="torch"), random.Random(seed)) for seed in range(50)]
    assert (np.stack(crops) == 7).all()


def test_images_are_the_same_whether_or_not_there_is_room_to_keep_them_decoded(tmp_path, images):
    cached = loop_of(tmp_path, images).images
    expected = [np.asarray(decode(cached[position])) for position in range(len(cached))]
    for room in (0, 100_000, 10**9):
        decoded = DecodedImages(cached, room)
        assert all(np.array_equal(decoded[row], expected[row]) for row in [*range(len(cached))] * 2)
