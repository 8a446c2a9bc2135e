"""Adapters: LIFT's modules, and their training in the fine-tuning loop."""

from dataclasses import replace

import pytest
import torch

from search_spaces.config.settings import Model
from storage.fs.paths import StoragePath
from tests.support import CPU, trial
from trainables.backbones.libraries import describe_backbone, open_backbone
from trainables.backbones.network import BlockAdapter
from trainables.data.trial_data import TrialData
from trainables.finetune.adapter import AdapterLoop, usual_width
from trainables.inference.features import FeatureExtractor
from trainables.trial import run_trial

TRANSFORMERS = ["dinov2", "vit", "clip", "timm_vit", "open_clip"]


def adapter_trial(workspace, images, folder, **training):
    return trial(workspace, images, method="adapter", model=Model(name=str(folder)), **training)


@pytest.mark.parametrize(("classes", "width"), [(2, 1), (100, 4), (1000, 32)])
def test_the_width_grows_with_the_classes(classes, width):
    assert usual_width(classes, blocks=12) == width


def test_an_adapter_runs_beside_the_mlp(backbones, tmp_path):
    spec = describe_backbone(Model(name=str(backbones / "timm_vit")), for_training=True)
    block = open_backbone(spec).starting_encoder(StoragePath(str(tmp_path))).blocks[0]
    tokens = 0.05 * torch.randn(2, 5, 16)
    after_attention = tokens + block.ls1(block.attn(block.norm1(tokens)))
    plain = block(tokens)
    adapter = BlockAdapter(block, block.norm2, width=3)
    assert torch.equal(block(tokens), plain)
    torch.nn.init.normal_(adapter.up.weight)
    token_size = after_attention.std(dim=-1, keepdim=True)
    assert token_size.max() < 1
    expected = plain + token_size * adapter.up(adapter.down(adapter.norm(after_attention)).relu())
    torch.testing.assert_close(block(tokens), expected)


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_only_the_adapters_and_the_classifier_train(backbones, tmp_path, images, kind):
    folder = adapter_trial(tmp_path, images, backbones / kind, max_epochs=1)
    loop = AdapterLoop(TrialData(folder), CPU)
    before = {key: value.clone() for key, value in loop.network.state_dict().items()}
    list(loop.epochs())
    changed = {key for key, value in loop.network.state_dict().items() if not torch.equal(value, before[key])}
    assert {key.partition(".")[0] for key in changed} == {"adapters", "classifier"}
    assert {"adapters.0.up.weight", "adapters.1.up.weight"} <= changed


def test_it_starts_as_the_cosine_to_the_frozen_class_means(backbones, tmp_path, images):
    folder = adapter_trial(tmp_path, images, backbones / "dinov2")
    data = TrialData(folder)
    features = FeatureExtractor.of_backbone(data.spec.model, folder.cache).load_parts(data, CPU)
    means = features["train"].reshape(3, 7, -1).mean(dim=1)
    expected = 25 * torch.cosine_similarity(features["val"][:, None], means[None], dim=2)
    assert AdapterLoop(data, CPU)._validator.score(data, "val") == pytest.approx(expected.numpy(), abs=1e-4)


def test_a_trial_that_is_cut_off_ends_as_one_left_alone(backbones, tmp_path, images):
    alone = adapter_trial(tmp_path / "alone", images, backbones / "dinov2", select="last")
    run_trial(alone, CPU)
    cut_off = adapter_trial(tmp_path / "cut", images, backbones / "dinov2", select="last")
    while cut_off.result() is None:
        asked = iter([False, True])
        run_trial(cut_off, replace(CPU, is_asked_to_pause=asked.__next__))
    assert cut_off.result().best_epoch == 3
    assert (cut_off.scores()["test"] == alone.scores()["test"]).all()
